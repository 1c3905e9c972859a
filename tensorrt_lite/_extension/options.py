"""The keyword arguments of a user's op, which are constants of the call."""

from collections.abc import Mapping
from typing import Any, final

import numpy as np

from tensorrt_lite._core.value import WeakFloat
from tensorrt_lite.errors import ArgumentTypeError


def _plain(where: str, thing: Any) -> Any:
    if isinstance(thing, WeakFloat):
        return float(thing)  # type: ignore[arg-type]
    if isinstance(thing, tuple | list):
        return tuple(_plain(where, part) for part in thing)
    if isinstance(thing, np.number | np.bool_):
        return thing.item()
    if thing is None or type(thing) in (bool, int, float, complex, str) or isinstance(thing, np.dtype):
        return thing
    if isinstance(thing, type) and issubclass(thing, np.generic):
        return np.dtype(thing)
    raise ArgumentTypeError(
        f"{where}: a keyword argument is a number, a string, a dtype, None or a tuple of those, got "
        f"{type(thing).__name__}. Pass arrays by position."
    )


@final
class Options:
    """Equal only if they print alike, since 1, 1.0 and True, or 0.0 and -0.0, may give different results."""

    __slots__ = ("_text", "keywords")

    def __init__(self, name: str, keywords: Mapping[str, Any]) -> None:
        self.keywords = {key: _plain(f"{name}({key}=)", keywords[key]) for key in sorted(keywords)}
        self._text = repr(self.keywords)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Options) and self._text == other._text
