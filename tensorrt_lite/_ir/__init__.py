"""Graphs of ops: recording them, and running one as an op."""
