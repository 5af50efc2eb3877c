"""The NumPy back end's table of rates, in seconds on one core."""

# For each call.
PYTHON = 15e-6
"""Handling one array in one kernel call, with the GIL held."""
BLAS_CALL = 9e-8
LOCKING_BLAS_CALL = 4e-7
"""Without AVX-512, OpenBLAS takes a buffer under a lock for each product."""
TINY_MATRIX = 5e-9
SPARSE_CALL = 2e-4

# For each run of an inner loop.
SHORT_RUN = 8e-9
EINSUM_RUN = 1e-8
FORMULA_RUN = 6e-9
REDUCER_RUN = 35e-9

# For each element.
LOOP_ELEMENT = 4e-10
STATE_ELEMENT = 1e-9
"""Combining one more slice's result into a reduction's state."""
TINY_PRODUCT = 6e-10
"""One multiplication and addition in ``np.matmul``'s loop for integers."""
EXACT_ELEMENT = 1e-9
"""Finding an integer's magnitude, and casting it to or from a float."""
SPARSE_ENTRY = 8e-10
SPARSE_ROW = 1.5e-9
"""Starting on the row of a dense table that a sparse matrix's entry multiplies."""
SPARSE_LINE = 3e-9
"""Starting on a row or column of the sparse matrix itself."""
VARIANCE = 1.4e-9
VARIANCE_SKIPPING_NAN = 3e-9
EMULATED = 4e-9
"""An operation on float16 or longdouble, which have no vector instructions."""

# For each byte, in cache.
BLAS_READ = 2.5e-11
BLAS_PACK = 6e-11
"""BLAS rearranging its input."""
SPARSE_BYTE = 4e-11
"""SciPy multiplying a row of a dense table by an entry."""
ARITHMETIC = 0.05e-9
DIVISION = 0.07e-9
SELECTION = 0.12e-9
TRANSCENDENTAL = 0.18e-9
OTHER_FUNCTION = 1.5e-9
COMBINING = {"sum": 0.05e-9, "prod": 0.5e-9, "min": 0.04e-9, "max": 0.04e-9}
OTHER_COMBINING = 0.5e-9
"""Combining by a reducer's own ``update``."""
SEARCHING = 0.12e-9
"""Combining for a reducer that finds places or ranks."""

# For the least time of a stage, on all threads. ``python -m benchmarks threshold``
# compares the outcome with NumPy's real time.
BEST_BLAS = 0.5
"""The best time of a large product, over the time that plans count on."""
BEST_UFUNCS = 0.55
"""The same for formulas, whose many short calls contend for the GIL."""
BEST_LOOPS = 0.27
"""The same for all other work, of which memory keeps only a few threads busy."""
READ_ARRAY = 4.2e-11
NEW_ARRAY = 1.39e-10
"""Writing a byte of memory that is touched for the first time."""
SCATTERED_ARRAY = 9e-11
"""Visiting a byte of an array whose matrices lie between each other."""
