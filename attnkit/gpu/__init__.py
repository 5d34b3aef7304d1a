"""The host half of each GPU stage: choose a configuration, allocate, launch."""
