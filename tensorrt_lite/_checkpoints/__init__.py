"""`save`, `load` and `CheckpointManager`."""
