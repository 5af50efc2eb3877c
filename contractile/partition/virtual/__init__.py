"""Virtual sources: arrays that are made from others as they are read.

To a stage, each looks like an array in storage. A file here has one kind's layout,
which the planner counts on, beside the code that reads it a bounded piece at a time.
Importing the file registers the kind.
"""

from contractile.partition.virtual import (
    gathers,
    joins,
    reshapes,
    runs,
    scans,
    shared_slices,
    slices,
    windows,
)

__all__ = [
    "gathers",
    "joins",
    "reshapes",
    "runs",
    "scans",
    "shared_slices",
    "slices",
    "windows",
]
