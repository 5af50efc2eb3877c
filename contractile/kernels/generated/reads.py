"""Many short stretches of a file, read in one call and so without the GIL."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache

from contractile.kernels.generated.compiling import compiled
from contractile.kernels.generated.frames import Frame, Processor


def read_runs(descriptor: int, address: int, size: int, offsets: Sequence[int]) -> int:
    """Lay the runs end to end, and say how many came whole before one did not."""
    given = array("q", [0, address, _pread(), descriptor, size, len(offsets), *offsets])
    compiled(_assembly, None)(given)
    return given[0]


@cache
def _pread() -> int:
    return ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0


def _assembly(subject: None, processor: Processor) -> str:
    code = Frame()
    code.argument()
    memory, pread = code.arguments(2, "ptr")
    descriptor = code.value(f"trunc i64 {code.argument()} to i32")
    size, count = code.arguments(2)
    going = code.local("i1")
    code.store("i1", "true", going)
    with code.loop(count, while_=going) as n:
        offset = code.load("i64", code.along(code.at("%given", 6 * 8), 8, n))
        place = code.along(memory, size, n)
        given = f"i32 {descriptor}, ptr {place}, i64 {size}, i64 {offset}"
        whole = code.integer("icmp eq", code.value(f"call i64 {pread}({given})"), size)
        code.store("i1", whole, going)
        with code.when(whole):
            code.store("i64", code.integer("add", n, 1), "%given")
    return code.text(processor)
