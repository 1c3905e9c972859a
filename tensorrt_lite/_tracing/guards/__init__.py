"""Finding the Python state that a trace depends on, and checking it at each call."""
