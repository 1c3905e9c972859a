"""Pickled optimizers of version 1 name `Recipe` in a cache, which is thrown away when they are opened."""

Recipe = dict
