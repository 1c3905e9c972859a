"""CUDA's status codes, which the runtime and the driver share."""

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_DEVICE = 101
INVALID_IMAGE = 200
INVALID_HANDLE = 400
ILLEGAL_STATE = 401
NOT_FOUND = 500
CAPTURE_UNSUPPORTED = 900
CAPTURE_INVALIDATED = 901
CAPTURE_MERGE = 902
CAPTURE_UNMATCHED = 903
CAPTURE_UNJOINED = 904
CAPTURE_ISOLATION = 905
CAPTURE_IMPLICIT = 906
CAPTURED_EVENT = 907


def runtime_error(status):
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    return CUDARuntimeError(status)


def driver_error(status):
    from cupy_backends.cuda.api.driver import CUDADriverError

    # Its constructor would ask the real driver for the text.
    error = CUDADriverError.__new__(CUDADriverError, str(runtime_error(status)))
    error.status = status
    return error
