"""Every name of llvmlite's that weldnn uses and that llvmlite does not promise to keep.

llvmlite lets one thread into LLVM at a time. LLVM itself lets threads work side by side if each has
its own context and target machine, so the two slow calls bypass llvmlite's lock.
"""

import ctypes
import threading

import llvmlite
import llvmlite.binding as llvm

try:
    _library = llvm.ffi.lib
    # llvmlite holds this lock in every call, also those from finalizers and other libraries.
    llvm_lock: threading.RLock = _library._lock._lock
    run_passes = _library.LLVMPY_RunNewModulePassManager._cfn
    _emit = _library.LLVMPY_TargetMachineEmitToMemory._cfn
except AttributeError as error:
    raise ImportError(
        f"weldnn cannot work with llvmlite {llvmlite.__version__}, which lacks the private name "
        f"{error.name!r}. Install llvmlite 0.50, or a newer weldnn."
    ) from error


def emit_object(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    with llvm.ffi.OutputString() as complaint:
        if not (buffer := _emit(machine, module, True, complaint)):
            raise RuntimeError(str(complaint))
    try:
        start, size = _library.LLVMPY_GetBufferStart(buffer), _library.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        _library.LLVMPY_DisposeMemoryBuffer(buffer)
