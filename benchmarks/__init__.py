"""Races tensorrt_lite against its peers, on the CPU or a GPU: see `python -m benchmarks --help`."""
