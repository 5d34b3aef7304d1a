"""The architectures: how each reads its config.json, what weights it has, and which layers they make."""
