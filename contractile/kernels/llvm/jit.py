"""Compiling with LLVM. Importing this loads llvmlite.

That is Numba's code generator. The rest of Numba would take ten times as long to load
and to compile, and has nothing to add to loops that are already LLVM's assembly.
"""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from contractile.kernels.command_buffers import Native
from contractile.kernels.llvm import code_cache
from contractile.kernels.processor import Processor
from contractile.system.processor import has_avx2, has_avx512

Writer = Callable[[Any, Processor], str]
"""Gives the assembly of a function named ``LOOP``."""

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # A call releases the GIL.
_LOCK = threading.Lock()
# The vectors are explicit, so few passes are of use. LLVM 22's whole pipeline also ends
# the process on some shuffles, in its VectorCombine.
_PASSES = (
    *("sroa", "simplify_cfg", "instruction_combine", "loop_rotate", "loop_unroll"),
    *("simplify_cfg", "instruction_combine"),
)

llvm.check_jit_execution()  # Raises OSError where a call of new code would crash.
llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_CPU, _FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
PROCESSOR = Processor.of(avx512=has_avx512(), avx2=has_avx2())


def function_of(write: Writer, subject: Hashable) -> Native:
    with _LOCK:
        return _function_of(write, subject, PROCESSOR)


@cache
def _function_of(write: Writer, subject: Hashable, processor: Processor) -> Native:
    text = write(subject, processor)
    target = _machine().triple, _CPU, _FEATURES.flatten()
    facts = llvm.llvm_version_info, target, _PASSES, text
    name = "loop_" + hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    engine = _engine()
    if not engine.get_function_address(name):
        if (code := code_cache.read(name)) is None:
            code = _compile(text.replace("@LOOP", f"@{name}"))
            code_cache.write(name, code)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
    address = engine.get_function_address(name)
    return Native(address, _SIGNATURE(address))


def _new_machine() -> Any:
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        _CPU, _FEATURES.flatten(), opt=2, codemodel="jitdefault", jit=True
    )


_machine = cache(_new_machine)


@cache
def _engine() -> Any:
    """Return the engine, which holds all code for the life of the process."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())


def _compile(text: str) -> bytes:
    machine = _machine()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        passes = llvm.create_new_module_pass_manager()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, llvm.create_pass_builder(machine, options))
        return machine.emit_object(module)
