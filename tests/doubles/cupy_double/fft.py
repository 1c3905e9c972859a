"""The functions of `cupy.fft` and its companions. They run under a plan only, as the backend's calls do."""

import threading
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

from . import kernels

NEEDS_CUFFT = {"fft", "rfft", "irfft"}
_VALUE_TYPES = {"fftn": "C2C", "ifftn": "C2C", "rfftn": "R2C", "irfftn": "C2R"}
_current = threading.local()


@dataclass
class Plan:
    made_for: tuple

    def __enter__(self):
        _current.plan = self
        return self

    def __exit__(self, *_):
        _current.plan = None


def _get_fft_plan(gpu, a, shape=None, axes=None, value_type="C2C"):
    kernels.unwrap(gpu, a)
    if not (a.flags.c_contiguous or a.flags.f_contiguous):
        raise ValueError("Input array a must be contiguous")
    if len(axes) > 3:
        raise ValueError("Only up to three axes is supported")
    if len(axes) > 1 and value_type != "C2C" and a.flags.f_contiguous:
        raise ValueError("C2R/R2C PlanNd for F-order arrays is not supported")
    if 0 in a.shape:
        raise ValueError("Invalid number of FFT data points specified.")
    return Plan((a.device.id, a.shape, a.dtype, tuple(shape), tuple(axes), value_type))


def _transform(name, gpu, a, s=None, axes=None, norm=None):
    if getattr(_current, "plan", None) != _get_fft_plan(gpu, a, s, axes, _VALUE_TYPES[name]):
        raise ValueError("The cuFFT plan and the array do not match")
    if name == "rfftn" and len(axes) > 1 and a.data.ptr % (2 * a.itemsize):
        raise RuntimeError("CUFFT_INVALID_VALUE")

    def compute(x):
        result = getattr(np.fft, name)(x, s, axes, norm)
        if name == "irfftn":
            # What cuFFT makes of a spectrum that no real signal has is undefined.
            stray = np.abs(np.fft.rfftn(result, s, axes, norm) - x).max()
            return result * np.nan if stray > 64 * np.finfo(x.dtype).eps * np.abs(x).max() else result
        return result

    return kernels.compute(gpu, compute, a)


def modules(gpu):
    """Members by module name. They are added to what those modules have already."""
    return {
        "cupy.fft": {name: partial(_transform, name, gpu) for name in _VALUE_TYPES},
        # The double keeps no plans, so its cache is always empty.
        "cupy.fft.config": {"get_plan_cache": lambda: SimpleNamespace(clear=lambda: None)},
        "cupyx.scipy.fft": {"get_fft_plan": partial(_get_fft_plan, gpu)},
    }
