"""What the work around the kernels costs, in seconds on one core.

Plans depend on the ratios of these figures, which differ little between machines, so
nothing is calibrated. The kernels' own rates are in their back ends.
"""

PYTHON = 15e-6
"""Python handling one slice or block of an array, with the GIL held."""
REPLAYED = 1e-7
"""The same in a call that is replayed from a command buffer."""
GATHERED_RUN = 8e-9
"""Starting to copy a run of a slice that lies in several blocks."""
FRESH_BYTE = 3e-10
"""The first touch of newly mapped memory."""
WRITE_BYTE = 1e-9
WRITE_RUN = 3e-6
WRITE_CALL = 3e-4
REMOTE_WRITE_CALL = 0.1
"""Two round trips to an object store: a tile, and its mark in the journal."""
READ_CALL = 1.5e-4
FETCH = 1e-2
"""What a task waits for another worker's blocks, however small they are."""
STORAGE_BYTE = 1 / 1.5e11
"""What a large parallel file system or object store gives all workers together."""
SLOW_STORAGE_BYTE = 2e-8
"""What one task gets from a busy disk."""
LOCAL_TASK = 2e-4
CLUSTER_TASK = 7e-3
SCHEDULER_TASK = 2e-3
"""The driver and the scheduler spend this on each task, however many workers run."""
PIECE = 2e-3
"""It hears of a piece of a block when that is cut, and again when it has moved."""
