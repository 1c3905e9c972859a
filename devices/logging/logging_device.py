"""A device that computes on the CPU, and tells the logger `logging_device` of all that it does."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

import tensorrt_lite as rt

logger = logging.getLogger(__name__)


def _shown(arrays: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)


class LoggingDevice(rt.CustomDevice):
    """Its handles are NumPy arrays."""

    def copy_in(self, array: np.ndarray) -> np.ndarray:
        logger.info("copy in %s", _shown([array]))
        return array

    def copy_out(self, handle: np.ndarray) -> np.ndarray:
        logger.info("copy out %s", _shown([handle]))
        return handle

    def execute(self, op: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs: list[np.ndarray] = op.run(*inputs)
        logger.info("%s(%s) -> %s", op.name, _shown(inputs), _shown(outputs))
        return outputs

    def close(self) -> None:
        logger.info("close")
