"""Neural networks: modules, layers, and the functions that they are made of."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite.nn._attention import attention
from tensorrt_lite.nn._functions import cross_entropy, gelu, layer_norm, log_softmax, relu, softmax

__all__ = ["attention", "cross_entropy", "gelu", "layer_norm", "log_softmax", "relu", "softmax"]

expose(globals())
