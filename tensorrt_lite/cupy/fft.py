"""`cupy.fft`, which has NumPy's names."""

from tensorrt_lite.numpy.fft import *  # noqa: F403
from tensorrt_lite.numpy.fft import __all__ as __all__
