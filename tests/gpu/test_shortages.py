"""Running out of memory outside CuPy's pool: for a library's handle or plan, a module or a graph."""

import pytest

import tensorrt_lite as rt
from tensorrt_lite._runtime.gpu import cublas
from tests.support import run_python

pytestmark = pytest.mark.not_core


def status_error(name, **fields):
    return type(name, (RuntimeError,), fields)("no room")


def fail_while_the_pool_hoards(cupy, monkeypatch, owner, name, error):
    """`owner.name` raises until the block that the pool keeps has been given back."""
    rt.synchronize(rt.zeros(1 << 20))
    cupy.double.memory_limit = 1 << 28
    plain, pool, raised = getattr(owner, name), cupy.get_default_memory_pool(), []

    def call(*args):
        if pool.total_bytes() - pool.used_bytes() >= 8 << 20:
            raised.append(error)
            raise error
        return plain(*args)

    monkeypatch.setattr(owner, name, call)
    return raised


@pytest.mark.parametrize("place", ["handle", "vague handle", "module", "solver", "plan"])
def test_the_pool_gives_way_and_no_feature_is_turned_off(cupy, gpu, monkeypatch, place):
    import cupy_backends.cuda.libs.cusolver as cusolver
    import cupyx.scipy.fft

    x = rt.eye(257) * 2
    owner, name, error, run = {
        "handle": (cublas.Cublas, "_call", cublas.CUBLASError("create", 3), lambda: x @ x / 4),
        "vague handle": (cublas.Cublas, "_call", cublas.CUBLASError("create", 1), lambda: x @ x / 4),
        "module": (cupy.cuda.Module, "load", status_error("CUDADriverError", status=2), rt.function(lambda: x / 2)),
        "solver": (cusolver, "dgetrf", status_error("CUSOLVERError", status=7), lambda: rt.linalg.solve(x, x)),
        "plan": (cupyx.scipy.fft, "get_fft_plan", status_error("CuFFTError", result=2), lambda: rt.fft.fft(x / 2)),
    }[place]
    raised = fail_while_the_pool_hoards(cupy, monkeypatch, owner, name, error)
    assert run()[0, 0].item() == pytest.approx(1)
    assert raised and not any(x.device._backend.features.problems.values())


def test_a_lasting_shortage_is_an_error_of_memory_and_the_feature_comes_back(cupy, gpu, monkeypatch):
    def refuse(*args):
        raise status_error("CUDADriverError", status=2)

    doubled = rt.function(lambda x: x * 2)
    with monkeypatch.context() as patch, pytest.raises(rt.errors.OutOfMemoryError, match="no room"):
        patch.setattr(cupy.cuda.Module, "load", refuse)
        doubled(rt.ones(2)).numpy()
    assert doubled(rt.ones(2)).tolist() == [2, 2] and cupy.double.kernel_launches[0] > 0


def test_a_vague_status_with_memory_to_spare_is_no_shortage(cupy, gpu, monkeypatch):
    def refuse(*args):
        raise cublas.CUBLASError("cublasCreate_v2", 1)

    monkeypatch.setattr(cublas.Cublas, "_call", refuse)
    with pytest.warns(rt.errors.PerformanceWarning, match="direct cuBLAS failed"):
        assert (rt.eye(2) @ rt.ones(2)).tolist() == [1, 1]


@pytest.mark.whole_card
@pytest.mark.parametrize("work", ["x @ x", "rt.linalg.solve(x, x)", "rt.fft.fft(x)", "rt.function(rt.abs)(x)"])
def test_a_library_starts_on_a_card_that_the_pool_has_filled(gpu, real_gpus, work):
    if real_gpus is None:
        pytest.skip("needs a card")
    code = f"""
        import cupy
        import tensorrt_lite as rt

        x, blocks, size = rt.eye(300), [], 1 << 34
        while size >= 1 << 20:
            try:
                blocks.append(cupy.empty(size, "uint8"))
            except MemoryError:
                size //= 2
        # A block of the pool's for this stream, so that only what lies outside the pool runs short.
        del blocks[0]
        cupy.get_default_memory_pool().free_all_blocks()
        rt.synchronize(rt.zeros(cupy.cuda.Device().mem_info[0] - (4 << 20), dtype=rt.uint8))
        print(abs(({work})[0, 0].item() - 1) < 1e-12, any(x.device._backend.features.problems.values()))
    """
    done = run_python(code, env={"TENSORRT_LITE_DEVICE": "gpu"})
    assert done.stdout == "True False\n", done.stderr
