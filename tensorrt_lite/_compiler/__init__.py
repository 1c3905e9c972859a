"""Graphs, their simplification and fusion, and the generated code that runs them."""
