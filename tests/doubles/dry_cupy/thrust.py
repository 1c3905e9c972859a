"""Thrust's sorts are precompiled, and would go round the stubs. Like CuPy's own kernels, they do not run."""


def install():
    """Call this once the runtime is stubbed, since it imports CuPy."""
    from cupy.cuda import thrust

    def sort(dtype, *addresses_and_shape):
        if dtype.name == "bfloat16":
            raise NotImplementedError(f"Sorting arrays with dtype '{dtype}' is not supported")

    thrust.sort = thrust.argsort = sort
