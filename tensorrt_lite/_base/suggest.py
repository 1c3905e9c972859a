"""Wording for a name that is not among the choices."""

from collections.abc import Iterable, Sequence

MAX_NAMES_SHOWN = 12


def _hint(got: str, names: Sequence[str]) -> str:
    import difflib

    return "".join(f"Did you mean {near!r}? " for near in difflib.get_close_matches(got, names, n=1))


def choices(got: object, options: Iterable[str]) -> str:
    names = list(options)
    return f"{_hint(str(got).lower(), names)}The choices are: {', '.join(names)}."


def among(name: str, names: Sequence[str]) -> str:
    """The nearest of a user's many `names`, and the first few."""
    shown = ", ".join(map(repr, names[:MAX_NAMES_SHOWN])) + (", ..." if len(names) > MAX_NAMES_SHOWN else "")
    return f"{_hint(name, names)}It has {shown}." if names else "It is empty."
