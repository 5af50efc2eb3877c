"""Sparse matrices, which are read as compressed rows or columns."""
