"""Optimizers. A step updates all of its variables or none, and traces into a few fused kernels."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite.optim._rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]

expose(globals())
