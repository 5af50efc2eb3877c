"""NumPy's functions, operators, methods and indexing on lazy arrays."""
