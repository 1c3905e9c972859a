"""`cupy.testing`, which has NumPy's names."""

from tensorrt_lite.numpy.testing import *  # noqa: F403
from tensorrt_lite.numpy.testing import __all__ as __all__
