"""The parameters of users' functions."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if sys.version_info >= (3, 14):
        import annotationlib

        # Or the annotations would be evaluated now, and they may name what only a type checker imports.
        return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
    return inspect.signature(function).parameters
