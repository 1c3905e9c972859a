import hashlib
import json
import struct

import numpy as np

import tensorrt_lite as rt
from tensorrt_lite._core.tensor import wrap


def bits(pytree):
    """A form that is equal for two pytrees only if their types, orders and bits are."""
    if hasattr(pytree, "_cells"):
        return type(pytree), bits({name: wrap(cell.snapshot()) for name, cell in pytree._cells().items()})
    if isinstance(pytree, rt.Tensor | np.ndarray | np.generic):
        return type(pytree), pytree.dtype, pytree.shape, np.asarray(pytree).tobytes()
    if isinstance(pytree, dict):
        return type(pytree), [(bits(key), bits(child)) for key, child in pytree.items()]
    if isinstance(pytree, list | tuple):
        return type(pytree), list(map(bits, pytree))
    if isinstance(pytree, float | complex):
        return type(pytree), struct.pack("dd", pytree.real, pytree.imag)
    return type(pytree), bits(vars(pytree)) if hasattr(pytree, "__dict__") else pytree


def noise(shape, dtype, seed=0):
    """Any bits at all, NaNs with payloads among them."""
    dtype = rt.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    data = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return data.reshape(-1).view(dtype).reshape(shape)


def flip(path, at=-1):
    content = bytearray(rt.io.read(path))
    content[at] ^= 1
    rt.io.write(path, content)


def joined(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def split(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def resealed(content, **metadata):
    """One of our files with other metadata, and a checksum that is right."""
    header, data = split(content)
    own = header["__metadata__"]
    own |= {f"tensorrt_lite.{key}": value for key, value in metadata.items()} | {"tensorrt_lite.sha256": "0" * 64}
    own["tensorrt_lite.sha256"] = hashlib.sha256(json.dumps(header).encode()).hexdigest()
    return joined(header, data)


class Tied(rt.nn.Module):
    def __init__(self):
        self.embed, self.head = rt.nn.Embedding(5, 3), rt.nn.Linear(3, 5)
        self.head.weight = self.embed.weight
