"""The race on a GPU: `python -m benchmarks --gpu`."""
