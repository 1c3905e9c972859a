"""Attention: composed of ops in blocks of queries, and for GPUs as two primitives with kernels of their own."""
