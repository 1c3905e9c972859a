"""Neural networks: modules, layers, and the functions that they are made of."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite.nn import init
from tensorrt_lite.nn._attention import attention
from tensorrt_lite.nn._functions import dropout, embedding, gelu, linear, log_softmax, relu, softmax
from tensorrt_lite.nn._layers import Dropout, Embedding, Linear, Sequential
from tensorrt_lite.nn._losses import cross_entropy
from tensorrt_lite.nn._module import Module
from tensorrt_lite.nn._normalisation import (
    BatchNorm1d,
    BatchNorm2d,
    LayerNorm,
    RMSNorm,
    batch_norm,
    layer_norm,
    rms_norm,
)

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "RMSNorm",
    "Sequential",
    "attention",
    "batch_norm",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "init",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "rms_norm",
    "softmax",
]

expose(globals())
