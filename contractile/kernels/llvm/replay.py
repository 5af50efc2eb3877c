"""The function that replays a command buffer.

A command buffer is an array of 64-bit words. Its header is the registers' address, the
first iteration and the stop, the number of words of moves, the number of calls, and the
address of the task's interrupt. Next comes each register that moves, with its step for
one iteration, and then the calls. A call is a function, the numbers of words of changes
and of arguments, and then both. A change sets an argument to a register plus a
constant. An inner loop is a call of this same function.

Once the task is interrupted, no further call is made.
"""

from __future__ import annotations

from contractile.kernels.command_buffers import Native
from contractile.kernels.llvm.frames import Frame
from contractile.kernels.llvm.loading import compiled
from contractile.kernels.llvm.vectors import Integer
from contractile.kernels.processor import Processor


def replayer() -> Native:
    return compiled(_assembly, None)


def _assembly(subject: None, processor: Processor) -> str:
    code = Frame()
    registers = code.argument("ptr")
    first, stop, moving, calls = code.arguments(4)
    interrupt = code.argument("ptr")

    def word(address: str, index: Integer) -> str:
        return code.along(address, 8, index)

    def words(address: str, count: int) -> list[str]:
        return [code.load("i64", word(address, n)) for n in range(count)]

    moves = word("%given", 6)

    def move(iterations: Integer) -> None:
        with code.loop(moving, 2) as n:
            register, step = words(word(moves, n), 2)
            place, step = (
                word(registers, register),
                code.integer("mul", step, iterations),
            )
            code.store("i64", code.integer("add", code.load("i64", place), step), place)

    move(first)
    cursor = code.local("ptr")
    with code.loop(code.integer("sub", stop, first)):
        code.store("ptr", word(moves, moving), cursor)
        with code.loop(calls, interrupt=interrupt):
            call = code.load("ptr", cursor)
            _, changing, given = words(call, 3)
            changes = word(call, 3)
            arguments = word(changes, changing)
            with code.loop(changing, 3) as n:
                place, register, constant = words(word(changes, n), 3)
                moved = code.load("i64", word(registers, register))
                value = code.integer("add", moved, constant)
                code.store("i64", value, word(arguments, place))
            code.lines.append(f"call void {code.load('ptr', call)}(ptr {arguments})")
            code.store("ptr", word(arguments, given), cursor)
        move(1)
    move(code.integer("sub", 0, stop))
    return code.text(processor)
