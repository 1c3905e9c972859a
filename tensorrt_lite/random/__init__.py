"""Random tensors. The numbers depend on the seed and on the order of draws, never on the device."""

import operator
from typing import Any, final

from tensorrt_lite._base.tracebacks import entry_point, expose
from tensorrt_lite._core.eager import EAGER
from tensorrt_lite._core.scope import Override
from tensorrt_lite._ops.creation import zeros_like
from tensorrt_lite._ops.handles.variable import commit, new_cell
from tensorrt_lite._ops.shape.shaping import stack
from tensorrt_lite._runtime.room import check_room
from tensorrt_lite.errors import ArgumentError
from tensorrt_lite.random._choosing import Choosing
from tensorrt_lite.random._distributions import Distributions
from tensorrt_lite.random._stream import Seed, first_state, home_of_new_streams

__all__ = ["Generator", "default_rng", "seed"]


@final
class Generator(Distributions, Choosing):
    """A Philox stream, with the methods of NumPy's generator. A copy or a pickle goes on from the same place."""

    __slots__ = ()

    @entry_point
    def spawn(self, n_children: int) -> "list[Generator]":
        """Independent generators. Their keys are one draw of this one."""
        if operator.index(n_children) < 0:
            raise ArgumentError(f"spawn: n_children cannot be negative, got {n_children}.")
        check_room(f"spawn of {n_children} generators", operator.index(n_children) * _BYTES_OF_A_GENERATOR)
        keys = self._bits((operator.index(n_children),), home_of_new_streams())
        children = [object.__new__(Generator) for _ in range(n_children)]
        with Override(device=keys.device):
            for child, state in zip(children, stack([keys, zeros_like(keys)], axis=1), strict=True):
                child._state = new_cell(state, None, trainable=False)
        return children

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (0,), self.__getstate__()


_BYTES_OF_A_GENERATOR = 700
_default: Generator | None = None


def default_rng(seed: "Seed | Generator" = None) -> Generator:
    """A new generator. With no seed, the operating system supplies one. A generator is returned as it is."""
    return seed if isinstance(seed, Generator) else Generator(seed)


def seed(n: Seed) -> None:
    """Restart the default generator, which layers and the functions of `tensorrt_lite.numpy.random` draw from."""
    commit([_default_generator()._state], [first_state(n)])


def _default_generator() -> Generator:
    global _default
    if _default is None:
        # It outlives any trace that happens to need it first.
        with Override(interpreter=EAGER):
            _default = Generator()
    return _default


expose(globals())
