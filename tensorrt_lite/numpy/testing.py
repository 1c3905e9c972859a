"""NumPy's assertions, which look at host copies of tensors."""

import numpy.testing

from tensorrt_lite._base.tracebacks import expose
from tensorrt_lite._numpy.host import showing

__all__ = [
    "assert_allclose", "assert_almost_equal", "assert_array_almost_equal", "assert_array_equal", "assert_array_less",
    "assert_equal",
]  # fmt: skip

assert_allclose = showing(numpy.testing.assert_allclose)
assert_almost_equal = showing(numpy.testing.assert_almost_equal)
assert_array_almost_equal = showing(numpy.testing.assert_array_almost_equal)
assert_array_equal = showing(numpy.testing.assert_array_equal)
assert_array_less = showing(numpy.testing.assert_array_less)
assert_equal = showing(numpy.testing.assert_equal)


expose(globals())
