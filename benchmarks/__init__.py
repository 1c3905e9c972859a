"""Races tensorrt_lite against PyTorch and JAX on the CPU: see `python -m benchmarks --help`."""
