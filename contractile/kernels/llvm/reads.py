"""Stretches of a file, read by compiled code and so without the GIL."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from contractile.kernels.base import InFile
from contractile.kernels.command_buffers import Queue
from contractile.kernels.llvm.frames import Frame, stacked
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.processor import Processor
from contractile.kernels.workspace import memory_order
from contractile.system.positioned import pread_address

# A signal may interrupt a read, or cut it short.
_MOST_FRUITLESS_READS = 16


def read_runs(descriptor: int, address: int, size: int, offsets: Sequence[int]) -> int:
    """Read runs of a file end to end, and count those before the first short read."""
    pread = pread_address()
    given = array("q", [0, address, pread, descriptor, size, len(offsets), *offsets])
    compiled(_assembly, None)(given)
    return given[0]


def read_slice(place: InFile, out: np.ndarray, queue: Queue) -> None:
    """Fill a dense array, by a call that can be replayed for other places."""
    axes = [n for n in memory_order(out) if out.shape[n] > 1]
    size = out.itemsize
    while axes and place.strides[axes[-1]] == size:
        size *= out.shape[axes.pop()]
    loops = stacked(
        *([x[n] for n in axes] for x in (out.shape, out.strides, place.strides))
    )
    origins = [out.ctypes.data, place.file.buffer_info()[0]]
    given = [0, *origins, place.offset, pread_address(), size, *loops]
    queue.call(compiled(_slice_assembly, len(axes)), given, origins, counts=True)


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


def _slice_assembly(depth: int, processor: Processor) -> str:
    code = Frame()
    code.argument()
    memory, file, offset, pread = code.arguments(4, "ptr")
    descriptor = code.value(f"trunc i64 {code.load('i64', file)} to i32")
    size, failed = code.argument(), code.at(file, 8)
    done, misses, going = code.local("i64"), code.local("i64"), code.local("i1")
    with code.stack([memory, offset], depth) as (run, start):
        code.store("i64", 0, done)
        code.store("i64", 0, misses)
        code.store("i1", code.integer("icmp eq", code.load("i64", failed), 0), going)
        with code.loop(code.integer("add", size, _MOST_FRUITLESS_READS), while_=going):
            before = code.load("i64", done)
            at = code.value(f"ptrtoint ptr {code.at(start, before)} to i64")
            given = f"i32 {descriptor}, ptr {code.at(run, before)}"
            given += f", i64 {code.integer('sub', size, before)}, i64 {at}"
            count = code.value(f"call i64 {pread}({given})")
            with code.when(code.integer("icmp sgt", count, 0)):
                code.store("i64", after := code.integer("add", before, count), done)
                code.store("i1", code.integer("icmp slt", after, size), going)
            with code.when(code.integer("icmp sle", count, 0)):
                missed = code.integer("add", code.load("i64", misses), 1)
                code.store("i64", missed, misses)
                with code.when(code.integer("icmp eq", missed, _MOST_FRUITLESS_READS)):
                    code.store("i64", 1, failed)
                    code.store("i1", "false", going)
    return code.text(processor)
