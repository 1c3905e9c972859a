"""The local disk. It uses `os`, since fsspec's local files neither sync nor stage a write beside its target."""

import contextlib
import errno
import os
import pathlib
import secrets
import shutil
import stat
from io import BufferedReader, FileIO
from typing import Any, Self

from tensorrt_lite.errors import ArgumentError
from tensorrt_lite.io._place import Draft, FolderEntry, Place, Stat, failure, translated

# Leaves room for the rest of a temporary name, within the usual 255 bytes.
_MAX_NAME_BYTES = 230


class Local(Place):
    def __init__(self, path: str) -> None:
        # This drops a final "/" or "/.", with which the system would look through a link.
        self.path = str(pathlib.PurePath(path))

    def child(self, name: str) -> Self:
        return type(self)(os.path.join(self.path, name))

    def identity(self) -> str:
        return os.path.realpath(self.path)

    def is_link(self) -> bool:
        return os.path.islink(self.path)

    def stat(self, *, cached: bool = False) -> Stat:
        found = os.stat(self.path)
        is_folder = stat.S_ISDIR(found.st_mode)
        return Stat(0 if is_folder else found.st_size, found.st_mtime, is_folder)

    def entries(self) -> list[FolderEntry]:
        with os.scandir(self.path) as found:
            return [FolderEntry(each.name, each.is_dir(follow_symlinks=False), each.is_symlink()) for each in found]

    def reader(self) -> BufferedReader:
        return open(self.path, "rb")

    def draft(self, *, exclusive: bool, like: Place | None = None) -> Draft:
        self.check_target(exclusive=exclusive)
        permissions = os.stat(like.path).st_mode & 0o777 if isinstance(like, Local) else 0o666
        return _LocalDraft(self.identity(), exclusive, permissions)

    def make_folders(self) -> None:
        if self.has_folder():
            return
        parent = Local(os.path.dirname(self.path))
        if parent.path != self.path:
            parent.make_folders()
        os.makedirs(self.path, exist_ok=True)
        _sync_folder(parent.path)

    def remove_file(self) -> None:
        os.unlink(self.path)

    def remove_folder(self) -> dict[str, OSError]:
        parent, name = os.path.split(self.path)
        if name in (os.curdir, os.pardir):
            # It would be emptied and then stay, and after a link ".." is not the folder that it seems to be.
            raise ArgumentError(f"io.rmtree: {self.path!r} ends in {name!r}. Give the folder by its own name.")
        # A way through the folder's own contents would vanish on the way.
        top = os.path.join(os.path.realpath(parent), name) if os.pardir in parent.split(os.sep) else self.path
        remaining: dict[str, OSError] = {}

        def note(_: object, path: str, raised: Any) -> None:
            if not isinstance(raised[1], FileNotFoundError):
                remaining.setdefault(path, translated(raised[1], "rmtree", path))

        # It walks by descriptors, so even a folder that turns into a link meanwhile is not followed.
        shutil.rmtree(top, onerror=note)
        return {path: error for path, error in remaining.items() if os.path.lexists(path)}

    def moved_directly(self, target: Place, *, overwrite: bool) -> bool:
        if not isinstance(target, Local):
            return False
        own = os.lstat(self.path)
        if stat.S_ISDIR(own.st_mode):
            if pathlib.PurePath(target.identity()).is_relative_to(self.identity()):
                raise ArgumentError(f"io.rename: the folder {self.path!r} cannot move into itself, to {target.path!r}.")
        elif own.st_nlink > 1 and os.path.lexists(target.path) and os.path.samestat(own, os.lstat(target.path)):
            # The system would report success and leave both names.
            raise ArgumentError(f"io.rename: {self.path!r} and {target.path!r} are the same file. Remove one name.")
        try:
            _rename(self.path, target.path, exclusive=not overwrite)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            raise
        return True


class _LocalDraft:
    """A temporary file beside its target, `.<name>.<random>.tmp`."""

    def __init__(self, target: str, exclusive: bool, permissions: int) -> None:
        self.target, self.exclusive = target, exclusive
        old = os.stat(target) if os.path.exists(target) else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError(errno.EINVAL, "it is a device, a pipe or a socket, which cannot be replaced")
        if old and not os.access(target, os.W_OK):
            raise failure(errno.EACCES)
        folder, name = os.path.split(target)
        name = name[:_MAX_NAME_BYTES]
        while len(os.fsencode(name)) > _MAX_NAME_BYTES:
            name = name[:-1]
        self.path = os.path.join(folder, f".{name}.{secrets.token_hex(8)}.tmp")
        first = old.st_mode & 0o700 if old else permissions
        self.file = FileIO(self.path, "x", opener=lambda path, flags: os.open(path, flags, first))
        if old:
            # Only root may give a file away, and some file systems have neither owners nor modes.
            for owners in ((-1, old.st_gid), (old.st_uid, -1)):
                with contextlib.suppress(OSError, AttributeError):
                    os.chown(self.path, *owners)
            with contextlib.suppress(OSError):
                os.chmod(self.path, old.st_mode & 0o777)

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self.file.write(data) :]

    def commit(self) -> None:
        os.fsync(self.file.fileno())
        self.file.close()
        _rename(self.path, self.target, exclusive=self.exclusive)

    def discard(self) -> None:
        try:
            self.file.close()
        finally:
            os.unlink(self.path)


def _rename(source: str, target: str, *, exclusive: bool) -> None:
    if exclusive and _linked(source, target):
        os.unlink(source)
    elif exclusive and os.path.lexists(target):
        raise failure(errno.EEXIST)
    else:
        os.replace(source, target)
    _sync_folder(os.path.dirname(target) or ".")


def _linked(source: str, target: str) -> bool:
    """A hard link takes a name only if it is free, in one step. Folders and some file systems have none."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        return False
    return True


def _sync_folder(folder: str) -> None:
    """A new name is durable once its folder is, which not every system can be asked for."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)
