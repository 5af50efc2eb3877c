"""The table of rates of generated code, in seconds on one core."""

# For each call.
COPY_CALL = 1.5e-6
"""Starting a copy, most of whose calls are replayed without Python."""
TILE_CALL = 1.5e-8

# For each run of an inner loop.
SHORT_RUN = 1e-9
FORMULA_RUN = 0.5e-9

# For each element.
PRODUCT = 2.5e-10
"""One multiplication and addition in a loop, of a scalar or a vector."""
CROSS_ELEMENT = 2e-10
CROSS_RUN = 8e-9
TILE_SCATTER = 1.5e-9
"""Storing an element of a product whose rows are not contiguous."""
GATHER = 5e-10
"""Moving one element by itself, as packing an operand of a pairwise sum does."""
PAIRWISE_SHARE = 0.5
"""The time of a formula's arithmetic in a register tile, over that in a plain loop."""
TWO_PASS_COMBINING = {"var": 0.22e-9, "argmin": 0.08e-9, "argmax": 0.08e-9}

# For each byte of a file.
STREAMING_GAIN = 1.5e-9
"""What reading a slice at a time saves over NumPy's panels, in ten passes. A file that
is worth a job is mostly read again, and the compiler is loaded only once."""

# For each byte, in cache.
PASS = 0.02e-9
"""Going over a formula's values once, however many operations it has."""
ARITHMETIC = 0.005e-9
DIVISION = 0.025e-9
ELEMENTARY = {
    "exp": 0.06e-9,
    "expit": 0.08e-9,
    "log": 0.1e-9,
    "tanh": 0.1e-9,
    "log1p": 0.13e-9,
    "log_expit": 0.2e-9,
    "logaddexp": 0.2e-9,
}
PAIRWISE_STORE = 0.01e-9
TILE_MULTIPLY = 1 / 2e11
TILE_PACK = 2.5e-11
TILE_STRIDE = 7e-11
"""Reading a left factor whose rows are not contiguous, from beyond the cache."""
