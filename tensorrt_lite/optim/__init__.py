"""Optimizers. A step updates all of its variables or none, and traces into a few fused kernels."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite.optim._clipping import clip_by_global_norm, clip_by_value, global_norm
from tensorrt_lite.optim._rules import SGD, Adam, AdamW
from tensorrt_lite.optim._scaling import LossScaler
from tensorrt_lite.optim._schedules import cosine_decay, exponential_decay, linear_decay, warmup

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "LossScaler",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine_decay",
    "exponential_decay",
    "global_norm",
    "linear_decay",
    "warmup",
]

expose(globals())
