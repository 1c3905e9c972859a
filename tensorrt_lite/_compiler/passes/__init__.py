"""Rewrites of a graph, and of its loops, that serve every target."""
