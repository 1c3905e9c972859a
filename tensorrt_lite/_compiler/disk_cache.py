"""Compiled code on disk. Whatever goes wrong with the folder costs time, never a result.

A binary's file name is the hash of its bytes, so damage shows. A key's file holds the name of its binary,
since one binary can serve many keys. Files appear by rename, so other processes see them whole or not at all.
"""

import contextlib
import hashlib
import os
import stat
import threading
from collections.abc import Iterable
from pathlib import Path

FOLDER_VARIABLE = "TENSORRT_LITE_CACHE"
MAX_FILES = 8192


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def location() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return os.path.abspath(os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or os.path.join(base, "tensorrt_lite")))


def folder() -> str | None:
    """The folder of this user's entries, unless somebody else could put code into it."""
    user = os.getuid() if hasattr(os, "getuid") else None
    path = os.path.join(location(), f"kernels-{user}")
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.lstat(path)
    except OSError:
        return None
    is_private = user is None or (status.st_uid == user and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
    return path if is_private and stat.S_ISDIR(status.st_mode) else None


def find(keys: Iterable[str]) -> dict[str, str]:
    """The path of an undamaged binary, for each key that has one."""
    home = folder()
    found: dict[str, str] = {}
    checked: set[str] = set()
    for key in keys if home else ():
        with contextlib.suppress(OSError, ValueError):
            name = Path(f"{home}/{key}.key").read_bytes().decode("ascii")
            path = f"{home}/{name}.bin"
            if name in checked or (name.isalnum() and digest(Path(path).read_bytes()) == name):
                checked.add(name)
                found[key] = path
    return found


def read(keys: Iterable[str]) -> dict[str, bytes]:
    """The undamaged binary of each key that has one."""
    binaries = {}
    for key, path in find(keys).items():
        with contextlib.suppress(OSError):
            binaries[key] = Path(path).read_bytes()
    return binaries


def store(keys: Iterable[str], binary: bytes) -> None:
    if (home := folder()) is None:
        return
    name = digest(binary)
    with contextlib.suppress(OSError):
        _write(f"{home}/{name}.bin", binary)
        for key in keys:
            _write(f"{home}/{key}.key", name.encode())
        _prune(home)


def _write(path: str, data: bytes) -> None:
    temporary = f"{path}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        Path(temporary).write_bytes(data)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(temporary)


def _prune(home: str) -> None:
    names = [name for name in os.listdir(home) if name.endswith((".key", ".bin", ".tmp"))]
    if len(names) > MAX_FILES:
        paths = sorted((os.path.join(home, name) for name in names), key=os.path.getmtime)
        for path in paths[: len(paths) - MAX_FILES // 2]:
            os.remove(path)
