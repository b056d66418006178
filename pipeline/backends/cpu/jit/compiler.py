"""From a function in the kernel language to machine code in this process."""

import threading
from collections.abc import Callable

import llvmlite.binding as llvm
import torch
from llvmlite import ir

from .language import Value, builder
from .target import Target

_NAME = "kernel"
_lock = threading.Lock()  # LLVM's global context is not thread-safe
_engines: list[llvm.ExecutionEngine] = []  # each owns its code, which has to outlive every caller


def compile_function(body: Callable[..., None], arity: int, target: Target) -> int:
    """The address of a native function of `arity` 64-bit integers, which does what `body` describes."""
    with _lock:
        machine = _machine(target)
        engine = llvm.create_mcjit_compiler(_optimised(_trace(body, arity), machine), machine)
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(_NAME))


def assembly(body: Callable[..., None], arity: int, target: Target) -> str:
    """The same function as text, for any processor: to tune a kernel, or to check that it builds there."""
    with _lock:
        machine = _machine(target)
        return str(machine.emit_assembly(_optimised(_trace(body, arity), machine)))


def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=3, jit=True)


def _trace(body: Callable[..., None], arity: int) -> ir.Module:
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * arity), _NAME)
    code = ir.IRBuilder(function.append_basic_block())
    token = builder.set(code)
    try:
        body(*(Value(argument, torch.int64) for argument in function.args))
    finally:
        builder.reset(token)
    code.ret_void()
    return module


def _optimised(source: ir.Module, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    source.triple, source.data_layout = machine.triple, str(machine.target_data)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # Kernels come vectorised and unrolled, so LLVM need only move variables into registers and tidy up.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
