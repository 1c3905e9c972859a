"""CuPy's exceptions, with its wording."""


class _StatusError(RuntimeError):
    def __init__(self, status):
        super().__init__(self._texts.get(status, f"CUDA error {status}"))
        self.status = status

    def __reduce__(self):
        return type(self), (self.status,)

    def _because(self, reason):
        """Add what a GPU would leave a test's author to guess."""
        if reason:
            self.args = (f"{self.args[0]} [{reason}]",)
        return self


_RUNTIME = {
    1: "cudaErrorInvalidValue: invalid argument",
    35: "cudaErrorInsufficientDriver: CUDA driver version is insufficient for CUDA runtime version",
    100: "cudaErrorNoDevice: no CUDA-capable device is detected",
    101: "cudaErrorInvalidDevice: invalid device ordinal",
    400: "cudaErrorInvalidResourceHandle: invalid resource handle",
    401: "cudaErrorIllegalState: the operation cannot be performed in the present state",
    700: "cudaErrorIllegalAddress: an illegal memory access was encountered",
    801: "cudaErrorNotSupported: operation not supported",
    900: "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing",
    901: "cudaErrorStreamCaptureInvalidated: operation failed due to a previous error during capture",
    903: "cudaErrorStreamCaptureUnmatched: the capture was not initiated in this stream",
    904: "cudaErrorStreamCaptureUnjoined: capturing stream has unjoined work",
    905: "cudaErrorStreamCaptureIsolation: dependency created on uncaptured work in another stream",
    906: "cudaErrorStreamCaptureImplicit: operation would make the legacy stream depend on a capturing blocking stream",
    907: "cudaErrorCapturedEvent: operation not permitted on an event last recorded in a capturing stream",
}
_DRIVER = {
    200: "CUDA_ERROR_INVALID_IMAGE: device kernel image is invalid",
    209: "CUDA_ERROR_NO_BINARY_FOR_GPU: no kernel image is available for execution on the device",
    400: "CUDA_ERROR_INVALID_HANDLE: invalid resource handle",
    500: "CUDA_ERROR_NOT_FOUND: named symbol not found",
    700: "CUDA_ERROR_ILLEGAL_ADDRESS: an illegal memory access was encountered",
}
_NVRTC = {4: "NVRTC_ERROR_INVALID_PROGRAM (4)", 6: "NVRTC_ERROR_COMPILATION (6)"}


class CUDARuntimeError(_StatusError):
    _texts = _RUNTIME


class CUDADriverError(_StatusError):
    _texts = _DRIVER


class NVRTCError(_StatusError):
    _texts = _NVRTC


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(size, total, limit)

    def __str__(self):
        size, total, limit = self.args
        ending = f", limit set to: {limit:,} bytes" if limit else ""
        return f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes{ending})."


class DynamicLibNotFoundError(RuntimeError):
    pass


class CompileException(Exception):
    def __init__(self, msg):
        super().__init__(msg)
