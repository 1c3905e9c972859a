"""The primitives, each in one declaration, and the array functions that are composed of them."""

import functools
import importlib
from collections.abc import Iterable

from tensorrt_lite._core.op import CATALOGUES, REGISTRY


@functools.cache
def declare_all() -> Iterable[str]:
    """Fill the registry. Modules that few programs need are otherwise imported at first use."""
    import pkgutil

    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return REGISTRY


CATALOGUES.append(declare_all)
