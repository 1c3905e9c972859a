import tensorrt_lite as rt
from tensorrt_lite._compiler import c_products
from tensorrt_lite._compiler.fusion import fuse
from tensorrt_lite._compiler.lowering import lower
from tensorrt_lite._compiler.simplify import simplify


def steps(f, *args):
    """The kernels, products and fallbacks that `f` becomes on the CPU."""
    (stage,) = rt.function(f).lower(*args)._routine.runner.stages
    return fuse(lower(simplify(stage.graph), c_products.MULTIPLIER))
