"""Devices, their backends and their executors. This layer runs functions on arrays and knows no op."""
