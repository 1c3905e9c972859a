"""Wording for a name that is not among the choices."""

from collections.abc import Iterable


def choices(got: object, options: Iterable[str]) -> str:
    import difflib

    names = list(options)
    nearest = difflib.get_close_matches(str(got).lower(), names, n=1)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are: {', '.join(names)}."
