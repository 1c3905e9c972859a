"""`numpy.lib.stride_tricks` for tensors. They have no strides of their own, so there is no `as_strided`."""

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._numpy.shaping import sliding_window_view

__all__ = ["sliding_window_view"]


expose(globals())
