"""TensorFlow's `Graph` and `Session`, over the tracer and the compiler of traced functions."""
