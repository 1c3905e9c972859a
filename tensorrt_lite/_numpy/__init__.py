"""NumPy's functions, composed of ops. Each module lists in `__all__` what `tensorrt_lite.numpy` takes from it."""
