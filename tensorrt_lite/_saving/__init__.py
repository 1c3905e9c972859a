"""`save_function` and `load_function`. docs/saved-functions.md describes the format."""
