"""The primitives, each in one declaration, and the array functions that are composed of them."""
