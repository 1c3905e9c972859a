"""Device and pinned memory, as mappings of the host's."""

import ctypes
import mmap
from typing import NamedTuple

from tests.doubles.dry_cupy import status

CAPACITY = 80 * 2**30


class Block(NamedTuple):
    address: int
    size: int
    device: int | None  # None for pinned host memory.
    pages: mmap.mmap


class Memory:
    def __init__(self, log):
        self._log = log
        self._blocks = {}

    def available(self, device):
        return CAPACITY - sum(block.size for block in list(self._blocks.values()) if block.device == device)

    def allocate(self, size, device):
        if size > self.available(device):
            raise status.runtime_error(status.OUT_OF_MEMORY)
        if not size:
            return 0
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        self._blocks[address] = Block(address, size, device, pages)
        self._log.add("malloc", address=address, bytes=size, device=device)
        return address

    def free(self, address):
        if not address:
            return
        if address not in self._blocks:
            raise status.runtime_error(status.INVALID_VALUE)
        block = self._blocks.pop(address)
        self._log.add("free", address=address, bytes=block.size, device=block.device)

    def find(self, address, size=1):
        """The block that holds this range, or None for pageable memory. A range may not run off its block."""
        for block in list(self._blocks.values()):
            if block.address <= address < block.address + block.size:
                if address + size > block.address + block.size:
                    raise status.runtime_error(status.INVALID_VALUE)
                return block
        return None

    def device_of(self, address, size=1):
        block = self.find(address, size)
        return block and block.device
