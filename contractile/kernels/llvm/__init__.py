"""The back end of generated code: a loop for each formula, and matrix products.

``backend`` lists the kernels, and ``rates`` times them. ``bodies`` types a formula's
arithmetic, and ``formula_parts`` cuts it around what is left to NumPy. ``nests``
chooses the loops for a layout. ``emitting`` writes them in LLVM's assembly, with
``vectors``, ``frames``, ``access``, ``reducer_loops`` and ``arg_loops``. ``launches``,
``folds`` and ``ranks`` call the result. ``gemm_calls`` calls ``register_tiles`` or
``blas``, and ``scatters`` calls ``scatter_loops``.
``replay`` runs command buffers of such calls. ``loading`` leads to ``jit``, which is
the only module that imports llvmlite.
"""
