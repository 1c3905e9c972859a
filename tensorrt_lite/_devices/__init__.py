"""Devices that are built on others: custom, parallel and remote ones, and the collectives between them."""
