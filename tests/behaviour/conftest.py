import pytest


@pytest.fixture(autouse=True)
def in_every_mode(mode):
    """Every test in this folder runs in each executor mode, and on the GPU."""
