"""The CuPy backend. Nothing here imports CuPy: the device manager hands it in, once it has found a GPU."""
