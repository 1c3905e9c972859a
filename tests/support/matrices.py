"""Seeded matrices with given spectra, for the tests of linear algebra."""

import numpy as np

KINDS = ["float64", "complex128"]


def normal(shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(x):
    return x.conj().mT


def unitary(size, dtype, seed):
    return np.linalg.qr(normal((size, size), dtype, seed)).Q


def hermitian(values, dtype="float64", seed=1):
    q = unitary(len(values), dtype, seed)
    return q * np.asarray(values, q.real.dtype) @ adjoint(q)


def with_singular_values(shape, values, dtype="float64", seed=2):
    u, v = (unitary(length, dtype, seed + i)[:, : len(values)] for i, length in enumerate(shape))
    return u * np.asarray(values, u.real.dtype) @ adjoint(v)
