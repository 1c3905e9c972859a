"""Random programs, run on NumPy and on each way in which this library can run them.

    python -m tests.generated --first 0 --count 1000 [--sanitize] [--log FILE]

A program is Python text that calls a namespace `xp`. With `oracle` as `xp` it gives NumPy's values, each with a bound
on how far a correct result can lie from it. With `tensorrt_lite` it has to stay within those bounds.

Not generated: variables, random draws, bad indices, forward mode, second derivatives, complex gradients, pooling,
`linalg` and `fft`. The sanitizers do not see from one array of a thread's scratch memory into the next.
"""
