import pytest

from tensorrt_lite._saving import chunks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


@pytest.fixture
def small_pieces(monkeypatch):
    """Small arrays then take the way of large ones."""
    monkeypatch.setattr(chunks, "PIECE_BYTES", 64)
