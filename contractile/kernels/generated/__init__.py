"""One vectorised loop for a formula and its combiner, compiled by Numba.

``bodies`` types a formula's arithmetic, and ``stages`` cuts it round what is left to
NumPy. ``nests`` chooses the loops for a layout. ``emitting`` writes them in LLVM's
assembly, with ``vectors``, ``access`` and ``reductions``. ``jit`` compiles that, and
is the only module that imports Numba. ``launches`` calls the result.
"""
