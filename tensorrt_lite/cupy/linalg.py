"""`cupy.linalg`, which has NumPy's names."""

from tensorrt_lite.numpy.linalg import *  # noqa: F403
from tensorrt_lite.numpy.linalg import __all__ as __all__
