"""`cupy.random`, which has NumPy's names."""

from tensorrt_lite.numpy.random import *  # noqa: F403
from tensorrt_lite.numpy.random import __all__ as __all__
