"""Blocks that say where the time goes, where a NaN comes from, and where data moves."""
