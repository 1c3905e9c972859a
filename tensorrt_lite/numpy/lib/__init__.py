"""The part of `numpy.lib` that takes tensors."""

from tensorrt_lite.numpy.lib import stride_tricks

__all__ = ["stride_tricks"]
