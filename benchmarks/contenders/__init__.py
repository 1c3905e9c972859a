"""The contenders. A module is imported only in the process that runs it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..inputs import Array, Inputs
from ..workloads import Workload

OURS = "ours"
CPU_ONLY = {"TENSORRT_LITE_DEVICE": "cpu", "JAX_PLATFORMS": "cpu"}
_MODULES = {OURS: "ours", "torch": "pytorch", "torch.compile": "pytorch", "jax": "jax", "jax.jit": "jax"}
CONTENDERS = list(_MODULES)

Function = Callable[..., Any]


class Case(NamedTuple):
    run: Callable[[], Any]  # Timed: does the work once, and waits for it.
    read: Callable[[Any], list[Array]]  # Not timed: turns what `run` returned into NumPy arrays.


def enters(contender: str, workload: Workload) -> bool:
    peers = ("torch", "jax") if workload.eager else ("torch", "torch.compile", "jax.jit")
    return contender == OURS or contender in peers


def build(contender: str, workload: Workload, inputs: Inputs) -> Case:
    """Import the contender and load its data. Tracing and compiling are left to the first run."""
    module = import_module(f".{_MODULES[contender]}", __name__)
    traced = not workload.eager and contender != "torch"
    return getattr(module, workload.program)(traced, **inputs)
