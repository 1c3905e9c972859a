"""cuBLAS's column-major products, checked as it checks them and computed by NumPy."""

import ctypes
from typing import NamedTuple

import numpy as np

_FLOAT32, _FLOAT64, _FLOAT16, _COMPLEX64, _COMPLEX128, _BFLOAT16 = 0, 1, 2, 4, 5, 14
_DTYPES = {_FLOAT32: "f4", _FLOAT64: "f8", _FLOAT16: "f2", _COMPLEX64: "c8", _COMPLEX128: "c16", _BFLOAT16: "u2"}
_HALF, _SINGLE, _SINGLE_FAST, _DOUBLE = (64, 65), (68, 69), (74, 75, 77), (70, 71)
# The compute types that go with each pair of operand type and result type.
_ALLOWED = {
    (_FLOAT16, _FLOAT16): _HALF + _SINGLE,
    (_FLOAT16, _FLOAT32): _SINGLE,
    (_BFLOAT16, _BFLOAT16): _SINGLE,
    (_BFLOAT16, _FLOAT32): _SINGLE,
    (_FLOAT32, _FLOAT32): _SINGLE + _SINGLE_FAST,
    (_COMPLEX64, _COMPLEX64): _SINGLE + _SINGLE_FAST,
    (_FLOAT64, _FLOAT64): _DOUBLE,
    (_COMPLEX128, _COMPLEX128): _DOUBLE,
}


class Matrices(NamedTuple):
    address: int
    type: int
    leading: int
    stride: int
    batch: int
    rows: int  # After the operation, like `columns`.
    columns: int
    operation: int  # None, transpose or conjugate transpose.

    def view(self, memory, device):
        dtype, shape = np.dtype(_DTYPES[self.type]), (self.batch, self.rows, self.columns)
        stored_rows = self.columns if self.operation else self.rows
        if min(*shape, self.stride) < 0 or self.operation not in (0, 1, 2) or self.leading < max(1, stored_rows):
            raise ValueError(f"illegal sizes in {self}")
        if 0 in shape:
            return np.empty(shape, dtype)
        steps = (self.stride, self.leading, 1) if self.operation else (self.stride, 1, self.leading)
        size = dtype.itemsize * (1 + sum((count - 1) * step for count, step in zip(shape, steps, strict=True)))
        if self.address % dtype.itemsize or memory.device_of(self.address, size) != device:
            raise ValueError(f"{self} is not aligned memory of device {device}")
        buffer = (ctypes.c_char * size).from_address(self.address)
        return np.ndarray(shape, dtype, buffer, strides=[step * dtype.itemsize for step in steps])

    def read(self, view):
        if self.type == _BFLOAT16:
            return (view.astype("u4") << 16).view("f4")
        values = view.astype("f4") if self.type == _FLOAT16 else view
        return values.conj() if self.operation == 2 else values

    def write(self, view, values):
        if self.type == _BFLOAT16:
            bits = values.view("u4")
            values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # Ties to even.
        view[...] = values


def prepare(memory, device, alpha, beta, a, b, c, compute_type):
    """Check the arguments, read the two scalars, and return the function that does the work."""
    if a.type != b.type or compute_type not in _ALLOWED.get((a.type, c.type), ()):
        raise NotImplementedError(f"types {a.type}, {b.type} and {c.type} with compute type {compute_type}")
    scalar = np.dtype("f2") if compute_type in _HALF else np.promote_types(_DTYPES[c.type], "f4")
    alpha, beta = (np.frombuffer(ctypes.string_at(address, scalar.itemsize), scalar)[0] for address in (alpha, beta))

    def views():
        return [matrices.view(memory, device) for matrices in (a, b, c)]

    @np.errstate(all="ignore")
    def work():
        left, right, out = views()
        product = alpha * (a.read(left) @ b.read(right))
        c.write(out, product + beta * c.read(out) if beta else product)

    views()
    return work
