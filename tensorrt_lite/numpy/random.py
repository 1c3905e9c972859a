"""`numpy.random` for tensors. The numbers are those of `tensorrt_lite.random`, and not NumPy's."""

from typing import Any

from tensorrt_lite._base.tracebacks import entry_point, expose
from tensorrt_lite._core.cell import Cell
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.handles.variable import commit
from tensorrt_lite.random import Generator, _default_generator, default_rng
from tensorrt_lite.random._choosing import Choosing
from tensorrt_lite.random._distributions import Distributions, Size
from tensorrt_lite.random._stream import Seed, first_state

__all__ = [
    "Generator", "RandomState", "beta", "binomial", "chisquare", "choice", "default_rng", "dirichlet", "exponential",
    "gamma", "get_state", "gumbel", "laplace", "logistic", "lognormal", "multivariate_normal", "normal", "permutation",
    "poisson", "rand", "randint", "randn", "random", "random_sample", "ranf", "rayleigh", "sample", "seed", "set_state",
    "shuffle", "standard_cauchy", "standard_exponential", "standard_gamma", "standard_normal", "standard_t", "uniform",
]  # fmt: skip


class RandomState(Distributions, Choosing):
    """NumPy's older interface: a generator's methods, and the names that it had for some of them."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return RandomState, (0,), self.__getstate__()

    @entry_point
    def seed(self, seed: Seed = None) -> None:
        commit([self._state], [first_state(seed)])

    @entry_point
    def get_state(self) -> tuple[int, int, int]:
        return self.__getstate__()

    @entry_point
    def set_state(self, state: tuple[int, int, int]) -> None:
        self.__setstate__(state)

    @entry_point
    def rand(self, *shape: int) -> Tensor:
        return self.random(shape)

    @entry_point
    def randn(self, *shape: int) -> Tensor:
        return self.standard_normal(shape)

    @entry_point
    def random_sample(self, size: Size = None) -> Tensor:
        return self.random(size)

    @entry_point
    def randint(self, low: TensorLike, high: TensorLike = None, size: Size = None, dtype: Any = int) -> Tensor:
        return self.integers(low, high, size, dtype)


class _Default(RandomState):
    """It draws from the default generator, which importing must not make: that would start a device."""

    __slots__ = ()

    @property
    def _state(self) -> Cell:  # type: ignore[override]
        return _default_generator()._state


# As in NumPy, the functions are the methods of one instance.
_shared = object.__new__(_Default)

beta = _shared.beta
binomial = _shared.binomial
chisquare = _shared.chisquare
choice = _shared.choice
dirichlet = _shared.dirichlet
exponential = _shared.exponential
gamma = _shared.gamma
get_state = _shared.get_state
gumbel = _shared.gumbel
laplace = _shared.laplace
logistic = _shared.logistic
lognormal = _shared.lognormal
multivariate_normal = _shared.multivariate_normal
normal = _shared.normal
permutation = _shared.permutation
poisson = _shared.poisson
rand = _shared.rand
randint = _shared.randint
randn = _shared.randn
random = _shared.random
random_sample = _shared.random_sample
ranf = _shared.random_sample
rayleigh = _shared.rayleigh
sample = _shared.random_sample
seed = _shared.seed
set_state = _shared.set_state
shuffle = _shared.shuffle
standard_cauchy = _shared.standard_cauchy
standard_exponential = _shared.standard_exponential
standard_gamma = _shared.standard_gamma
standard_normal = _shared.standard_normal
standard_t = _shared.standard_t
uniform = _shared.uniform


expose(globals())
