"""Learning rates as functions of the number of steps taken. They compute with tensors, so a step is traced once."""

import functools
import math

from tensorrt_lite._base import dtypes
from tensorrt_lite._base.arguments import as_count
from tensorrt_lite._core.tensor import Tensor, TensorLike
from tensorrt_lite._ops.creation import asarray
from tensorrt_lite._ops.elementwise.arithmetic import clip, maximum
from tensorrt_lite._ops.elementwise.logic import cast, where
from tensorrt_lite._ops.elementwise.transcendental import cos
from tensorrt_lite.optim._optimizer import Schedule, in_range

# Each schedule is a partial of one of the private functions. Pickles name those, so none may ever move.


def _progress(step: TensorLike, steps: int) -> Tensor:
    return clip(cast(asarray(step), dtypes.float64) / steps, 0, 1)


def _linear(lr: float, end: float, steps: int, step: TensorLike) -> Tensor:
    done = _progress(step, steps)
    return lr * (1 - done) + end * done


def _cosine(lr: float, end: float, steps: int, step: TensorLike) -> Tensor:
    return end + (lr - end) * (0.5 + 0.5 * cos(math.pi * _progress(step, steps)))


def _exponential(lr: float, factor: float, every: int, step: TensorLike) -> Tensor:
    return lr * factor ** cast(asarray(step) // every, dtypes.float64)


def _warmup(lr: float | Schedule, start: float, steps: int, step: TensorLike) -> Tensor:
    step = asarray(step)
    after, done = lr(maximum(step - steps, 0)) if callable(lr) else lr, _progress(step, steps)
    return where(step < steps, start * (1 - done) + after * done, after)


def linear_decay(lr: float, steps: int, *, end: float = 0.0) -> Schedule:
    """A straight line from `lr` to `end`, which it reaches after `steps` and then keeps."""
    steps = as_count("linear_decay", "steps", steps)
    return functools.partial(_linear, in_range("lr", lr), in_range("end", end), steps)


def cosine_decay(lr: float, steps: int, *, end: float = 0.0) -> Schedule:
    """Half a cosine wave from `lr` to `end`, which it reaches after `steps` and then keeps."""
    steps = as_count("cosine_decay", "steps", steps)
    return functools.partial(_cosine, in_range("lr", lr), in_range("end", end), steps)


def exponential_decay(lr: float, factor: float, *, every: int = 1) -> Schedule:
    """`lr`, multiplied by `factor` after each `every` steps."""
    every = as_count("exponential_decay", "every", every)
    return functools.partial(_exponential, in_range("lr", lr), in_range("factor", factor), every)


def warmup(lr: float | Schedule, steps: int, *, start: float = 0.0) -> Schedule:
    """A straight line from `start` to `lr` over `steps`. A schedule as `lr` begins where the line ends."""
    lr, steps = lr if callable(lr) else in_range("lr", lr), as_count("warmup", "steps", steps, least=0)
    return functools.partial(_warmup, lr, in_range("start", start), steps)
