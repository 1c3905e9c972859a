"""The primitives of neural networks and their optimizers."""
