"""The copies to and from a GPU, on real CuPy over a stubbed runtime, where only copies have an effect."""

import tensorrt_lite as rt
from tensorrt_lite._saving import chunks
from tests.checkpoints.support import bits, noise
from tests.doubles import dry_cupy
from tests.gpu.test_dry import use_gpu


def round_trip(log, folder):
    import cupy

    use_gpu()
    chunks.PIECE_BYTES = 64
    arrays = [noise((9, 11), name) for name in ("bool", "bfloat16", "complex128")]
    manager = rt.CheckpointManager(folder)
    manager.save(1, [*map(rt.asarray, arrays), cupy.ones((9, 9)).T])
    state = [*(rt.zeros_like(array) for array in arrays), cupy.zeros((9, 9))]
    assert manager.restore(state) == 1 and bits([x.numpy() for x in state[:3]]) == bits(arrays)


def test_real_cupy_takes_our_calls(tmp_path):
    dry_cupy.run(f"{__name__}:round_trip", str(tmp_path))
