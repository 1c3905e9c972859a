"""Traced functions: recording a graph, knowing when it still holds, and calling it."""
