"""The shortcut: NumPy itself, called on tensors' bare arrays where the chain could decide nothing.

That is so on `scope.host`, which is a device only while nothing but tapes looks on. In every other case, and whenever
NumPy raises, the general path takes over, so it alone words errors. The two give the same bits.
"""
