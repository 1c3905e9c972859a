"""The contenders. A module is imported only in the process that runs it."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ..inputs import Array, Inputs
from ..workloads import Workload

OURS = "ours"
CPU_ONLY = {"TENSORRT_LITE_DEVICE": "cpu", "JAX_PLATFORMS": "cpu"}
ON_GPU = {
    "TENSORRT_LITE_DEVICE": "gpu",
    # TF32 is off in each library, and then in cuBLAS itself.
    "CUPY_TF32": "0",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
    # Giving up on CUDA graphs is an error instead of a quietly slower peer.
    "TORCHINDUCTOR_CUDAGRAPH_OR_ERROR": "1",
}
CONTENDERS = [OURS, "torch", "torch.compile", "jax", "jax.jit"]
GPU_CONTENDERS = [OURS, "cupy", "torch", "torch.compile"]
_MODULES = {"torch": "pytorch", "torch.compile": "pytorch", "jax.jit": "jax"}

Function = Callable[..., Any]


class Mode(NamedTuple):
    traced: bool
    gpu: bool = False
    graphs: bool = False  # Whether to ask for CUDA graphs, of a contender that has to be asked.


class Case(NamedTuple):
    run: Callable[[], Any]  # Timed: does the work once, and waits for it.
    read: Callable[[Any], list[Array]]  # Not timed: turns what `run` returned into NumPy arrays.


def enters(contender: str, workload: Workload) -> bool:
    if workload.entrants is not None:
        return contender in workload.entrants
    peers = ("torch", "jax") if workload.eager else ("torch", "torch.compile", "jax.jit")
    return contender == OURS or contender in peers


def build(contender: str, workload: Workload, inputs: Inputs) -> Case:
    """Import the contender and load its data. Tracing and compiling are left to the first run."""
    library = _MODULES.get(contender, contender)
    module, name = (workload.program, library) if workload.is_model else (library, workload.program)
    traced = not workload.eager and contender not in ("torch", "cupy")
    return getattr(import_module(f".{module}", __name__), name)(Mode(traced, workload.gpu, workload.graphs), **inputs)
