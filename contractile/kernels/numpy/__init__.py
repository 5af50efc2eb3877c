"""The back end whose kernels call NumPy."""
