"""What makes immutable values act as NumPy's arrays do: writes, views and variables."""
