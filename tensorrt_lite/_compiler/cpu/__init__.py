"""C for the CPU: writing it, building it and running it."""
