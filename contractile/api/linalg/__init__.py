"""Decompositions and solvers: NumPy's ``linalg``, and the truncated SVD."""
