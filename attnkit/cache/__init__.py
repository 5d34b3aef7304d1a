"""`attnkit.KVCache`: who holds which page, and how tokens reach their pages on each device."""
