"""Reverse-mode differentiation: the tape, its backward pass, and the transforms built on them."""
