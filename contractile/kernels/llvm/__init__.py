"""Compiled code: a loop for each formula and its reducer, and matrix products.

``bodies`` types a formula's arithmetic, and ``stages`` cuts it round what is left to
NumPy. ``nests`` chooses the loops for a layout. ``emitting`` writes them in LLVM's
assembly, with ``vectors``, ``frames``, ``access`` and ``reductions``. ``launches``,
``folds`` and ``ranks`` call the result. ``products`` calls ``tiles`` or ``blas``.
``playing`` plays command buffers of such calls. ``compiling`` leads to ``jit``, which is the only
module that imports llvmlite.
"""
