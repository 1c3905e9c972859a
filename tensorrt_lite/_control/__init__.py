"""Branches and loops: Python's own in eager code, and ops that hold graphs where the numbers are unknown."""
