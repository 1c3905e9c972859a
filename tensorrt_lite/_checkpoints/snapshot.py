"""A pytree as it is at one moment, and writing that to a file."""

import zlib
from collections.abc import Iterator
from typing import Any, final

import numpy as np

from tensorrt_lite._checkpoints import document
from tensorrt_lite._checkpoints.pytrees import fitting, has_numbers, leaves_of, refuse_tracing
from tensorrt_lite._core.cell import Cell, Locked
from tensorrt_lite._core.dispatch import to_value
from tensorrt_lite._core.stateful import AttributeName
from tensorrt_lite._core.tensor import Tensor, wrap
from tensorrt_lite._core.value import Value
from tensorrt_lite._runtime.backend import Array
from tensorrt_lite._runtime.device import Device
from tensorrt_lite._saving import fields, tensor_file
from tensorrt_lite._saving.chunks import bytes_of
from tensorrt_lite.errors import ArgumentError, PlacementError, StateError
from tensorrt_lite.random import _default_generator


@final
class Snapshot:
    """With a `step` it is a checkpoint, which is written later and so has its own copies of NumPy and CuPy arrays.

    Tensors need no copies: a buffer is reused only while nothing else holds it.
    """

    def __init__(self, caller: str, pytree: Any, step: int | None = None) -> None:
        refuse_tracing(caller)
        self._caller = caller
        owners: dict[str, Any] = {}
        first_names: dict[int, str] = {}
        with fitting(self._caller):
            leaves = {name: leaf for name, leaf in leaves_of(caller, pytree).items() if has_numbers(leaf)}
            for name, leaf in leaves.items():
                if name == tensor_file.METADATA or not document.is_unicode(name):
                    raise ArgumentError(f"{caller}: safetensors does not allow the name {name!r}. Change the key.")
                with fields.inside(repr(name)):
                    fields.check_shape(leaf.shape)
                owners[first_names.setdefault(id(leaf), name)] = leaf
            stored_names = {name: first_names[id(leaf)] for name, leaf in leaves.items()}
            self._attributes = [stored_names[name] for name in leaves if type(name) is AttributeName]
            self._pytree = document.write_pytree(caller, pytree, (), stored_names)
        extra = [] if step is None else list(_default_generator()._cells().values())
        cells = {leaf for leaf in (*owners.values(), *extra) if type(leaf) is Cell}
        with Locked(cells):
            values = {cell: cell.snapshot() for cell in cells}
        self._borrowed = {name for name, leaf in owners.items() if step is None and not isinstance(leaf, Cell | Tensor)}
        self._arrays = {
            name: self._settled(name, values[leaf] if type(leaf) is Cell else leaf) for name, leaf in owners.items()
        }
        self._progress = None if step is None else document.Progress(step, wrap(values[extra[0]]).tolist())

    def _settled(self, name: str, leaf: Any) -> tuple[Array, Device | None]:
        """This waits, so that a failed update is raised by the thread that caused it."""
        share = name in self._borrowed
        if isinstance(leaf, np.ndarray):
            return np.array(leaf, copy=None if share else True), None
        value = leaf if type(leaf) is Value else to_value(leaf, share=share)
        array, device = wrap(value)._leave(self._caller, is_deliberate=True)
        try:
            # A checkpoint that is under way must not depend on a worker that may be lost.
            return (device._backend.download(array), None) if device._is_proxy else (array, device)
        except PlacementError as error:
            raise PlacementError(f"{self._caller}: {name!r}: {error}") from None

    def write(self, path: str) -> None:
        # The checksums are in the header, and a remote file cannot be gone back over, so this takes two passes.
        crcs = dict.fromkeys(self._arrays, 0)
        for name, source in self._arrays.items():
            for piece in bytes_of(*source):
                crcs[name] = zlib.crc32(piece, crcs[name])
        with fitting(self._caller):
            arrays = {name: (array, crcs[name]) for name, (array, _) in self._arrays.items()}
            header, order = document.lay_out(self._pytree, arrays, self._attributes, self._progress)
        with tensor_file.open_to_write(self._caller, path) as file:
            file.write(header)
            for name in order:
                file.writelines(self._unchanged(name, crcs[name]) if name in self._borrowed else self._bytes(name))

    def _bytes(self, name: str) -> Iterator[memoryview]:
        return bytes_of(*self._arrays[name])

    def _unchanged(self, name: str, expected: int) -> Iterator[bytes]:
        """Or another thread's write to an array would replace a good file with one that fails its checksum."""
        crc = 0
        for piece in map(bytes, self._bytes(name)):
            crc = zlib.crc32(piece, crc)
            yield piece
        if crc != expected:
            raise StateError(f"{self._caller}: the array {name!r} changed while it was being saved. Save a copy.")
