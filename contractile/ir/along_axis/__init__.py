"""NumPy functions for the nodes that work along an axis, with their stated costs.

Stored digests hold the names of the functions that an ``Apply`` calls.
"""
