"""Ops along axes: reductions, cumulative sums and products, sorting and sets."""
