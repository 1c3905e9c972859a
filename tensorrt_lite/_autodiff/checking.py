"""Forwards to `_tracing.checking`, until the package's own import names that."""

from tensorrt_lite._tracing.checking import check_gradients

__all__ = ["check_gradients"]
