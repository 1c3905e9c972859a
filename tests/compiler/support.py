import tensorrt_lite as rt
from tensorrt_lite._compiler.cpu.program import c_schedule
from tensorrt_lite._compiler.passes.simplify import simplify


def steps(f, *args):
    """The kernels, products and fallbacks that `f` becomes on the CPU."""
    (stage,) = rt.function(f).lower(*args)._routine.runner.stages
    return c_schedule(simplify(stage.graph))[1]
