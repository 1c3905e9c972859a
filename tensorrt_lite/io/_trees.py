"""Work on many files or on two places, written once for every kind of storage."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator

from tensorrt_lite.errors import ArgumentError, RemovalError
from tensorrt_lite.io._files import PIECE_BYTES, AtomicWriter
from tensorrt_lite.io._place import FolderEntry, Place, reporting
from tensorrt_lite.io._progress import ProgressBar

WILDCARD = re.compile(r"[*?[]")
_MAX_NAMED = 10


def matches(place: Place, parts: list[str]) -> Iterator[list[str]]:
    """The names that lead from `place` to each path that `parts` match."""
    if not parts:
        if place.is_link() or place.find():
            yield []
        return
    part, *rest = parts
    if not WILDCARD.search(part):
        yield from ([part, *names] for names in matches(place.child(part), rest))
        return
    if part == "**" and rest:
        yield from matches(place, rest)
    for name, is_folder, is_link in _entries_if_any(place):
        if (name.startswith(".") and not part.startswith(".")) or not fnmatch.fnmatchcase(name, part):
            continue
        if not rest:
            yield [name]
        if is_folder if part == "**" else rest and (is_folder or is_link):
            yield from ([name, *names] for names in matches(place.child(name), parts if part == "**" else rest))


def _entries_if_any(place: Place) -> list[FolderEntry]:
    try:
        return place.entries()
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_real_folder(place: Place) -> bool:
    return not place.is_link() and place.stat().is_directory


def remove_tree(place: Place) -> None:
    with reporting("rmtree", place):
        if not is_real_folder(place):
            place.remove_file()
            return
        remaining = place.remove_folder()
    if remaining:
        lines = [f"\n  {error}".replace("io.rmtree: ", "", 1) for error in list(remaining.values())[:_MAX_NAMED]]
        error = RemovalError(
            f"io.rmtree: {len(remaining)} of the paths in {place.path!r} could not be removed. "
            f"The error's `remaining` has them all.{''.join(lines)}"
        )
        error.remaining = remaining
        raise error from next(iter(remaining.values()))


def check_transfer(function: str, source: Place, target: Place, *, overwrite: bool) -> None:
    if source.identity() == target.identity():
        raise ArgumentError(f"io.{function}: {source.path!r} and {target.path!r} are the same file.")
    with reporting(function, target):
        target.check_target(exclusive=not overwrite)


def copy_file(function: str, source: Place, target: Place, *, overwrite: bool) -> None:
    with reporting(function, target):
        if source.copied_directly(target):
            return
    with reporting(function, source), source.reader() as reader:
        size = source.stat(cached=True).size
        with reporting(function, target):
            writer = AtomicWriter(target, target.draft(exclusive=not overwrite, like=source))
        with contextlib.closing(ProgressBar(source.path, size)) as progress, writer:
            while True:
                with progress:
                    count = writer.write(reader.read(PIECE_BYTES))
                if not count:
                    return
                progress.advance(count)
