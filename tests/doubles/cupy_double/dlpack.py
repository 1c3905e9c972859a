"""DLPack between arrays of the double. No other library could open its capsules."""

import warnings

_CPU, _CUDA = 1, 2
_LEGACY_STREAM = 1


class Capsule:
    def __init__(self, array):
        self._array = array


def device_of(array):
    return _CUDA, array._memory.device_id


def export(array, *, stream=None, max_version=None, dl_device=None, copy=None):
    gpu = array._gpu
    if dl_device == (_CPU, 0):
        if copy is False:
            raise ValueError("GPU memory cannot be exported to CPU without copy.")
        return array.get().__dlpack__(max_version=max_version)
    if dl_device not in (None, device_of(array)):
        raise BufferError("unsupported device requested.")
    if copy is True:
        raise BufferError("copy=True only supported for copy to CPU.")
    if stream is not None and not (isinstance(stream, int) and stream >= -1):
        raise ValueError(f"On CUDA, the valid stream for the DLPack protocol is -1, 1, 2, or larger, not {stream}")
    if stream == 0:
        warnings.warn("Stream 0 is passed from a library that you are converting to", stacklevel=2)
    # The consumer waits for this thread's current stream, whichever one wrote the array.
    current = gpu.cupy.cuda.get_current_stream()
    if stream != -1 and (stream or _LEGACY_STREAM) != (current.ptr or _LEGACY_STREAM):
        current.record()._hold_up(gpu.queue_at(stream or _LEGACY_STREAM))
    return Capsule(array)


def from_dlpack(gpu, array, *, copy=None):
    cuda, capsule = gpu.cupy.cuda, array
    if hasattr(array, "__dlpack_device__"):
        kind, device = array.__dlpack_device__()
        if kind != _CUDA:
            raise TypeError("CPU arrays cannot be directly imported to CuPy.")
        with cuda.Device(device):
            stream = cuda.get_current_stream().ptr or _LEGACY_STREAM
            try:
                capsule = array.__dlpack__(stream=stream, max_version=(1, 0), copy=copy)
            except TypeError:
                if copy is not None:
                    raise
                capsule = array.__dlpack__(stream=stream)
    if not isinstance(capsule, Capsule) or capsule._array is None:
        raise ValueError("A DLPack tensor object cannot be consumed multiple times")
    source, capsule._array = capsule._array, None
    memory = cuda.UnownedMemory(source.data.ptr, source.nbytes, source, source.data.device_id)
    return gpu.ndarray(source.shape, source.dtype, cuda.MemoryPointer(memory, 0), source.strides)
