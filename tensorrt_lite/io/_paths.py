"""From a user's path to a place. No character of a name has a meaning but `/`."""

import os
import re
from typing import TypeAlias

from tensorrt_lite._base.arguments import choices
from tensorrt_lite.errors import ArgumentError, ArgumentTypeError
from tensorrt_lite.io._buckets import S3, Gcs
from tensorrt_lite.io._local import Local
from tensorrt_lite.io._place import Place
from tensorrt_lite.io._stores import FsspecPlace, Memory

Path: TypeAlias = str | os.PathLike[str]

_STORES: dict[str, type[FsspecPlace]] = {store.scheme: store for store in (Memory, S3, Gcs)}
_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)


def split(function: str, path: Path) -> tuple[str, str]:
    """The scheme, which is empty for a plain path, and what follows it."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str):
        raise ArgumentTypeError(f"io.{function}: a path must be a str or a PathLike, got {type(text).__name__}.")
    if not text or "\0" in text:
        raise ArgumentError(f"io.{function}: a path cannot be empty or hold a null character, got {text!r}.")
    if not (uri := _URI.fullmatch(text)):
        if text.startswith(tuple(f"{scheme}:/" for scheme in _STORES)):
            raise ArgumentError(
                f"io.{function}: {text!r} looks like a URI that lost a slash, as it does in a pathlib.Path. "
                "Pass a URI as a str, or start a local path with './'."
            )
        return "", text
    scheme, rest = uri[1].lower(), uri[2]
    if scheme != "file" and scheme not in _STORES:
        raise ArgumentError(f"io.{function}: unknown scheme in {text!r}. {choices(scheme, ['file', *_STORES])}")
    if scheme == "file" and not os.path.isabs(rest):
        raise ArgumentError(f"io.{function}: file:// must be followed by an absolute path, got {text!r}.")
    return scheme, rest


def locate(function: str, path: Path) -> Place:
    scheme, rest = split(function, path)
    if scheme not in _STORES:
        return Local(rest)
    place = _STORES[scheme](rest.strip("/"))
    if objection := place.objection():
        raise ArgumentError(f"io.{function}: {place.path!r} {objection}.")
    return place
