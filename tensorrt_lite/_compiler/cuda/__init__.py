"""CUDA for a GPU: writing it, building it and launching it."""
