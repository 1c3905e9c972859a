"""Ops that users define, and the modules that hold them."""
