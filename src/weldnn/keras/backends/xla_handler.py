"""The native handler through which XLA runs routines. It follows XLA's `xla/ffi/api/c_api.h`."""

from weldnn.framework.native.code import find_routine, locking, run_routine
from weldnn.framework.native.words import ROUTINE
from weldnn.jit import I32, I64, Index, Kernel, Value, View, constant

MAJOR_VERSION, _MINOR_VERSION = 0, 1
"""Of the interface. XLA refuses a handler whose version it does not support."""

REGISTRY, UNKNOWN_KEY = range(2)
"""The words of the handler's context: the registry's address, and that of an error's text."""

# The positions of fields in XLA's structures, in words.
_EXTENSION, _API, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 2, 5, 10, 15  # XLA_FFI_CallFrame
_COUNT, _ITEMS, _VALUES = 2, 4, 5  # XLA_FFI_Args, XLA_FFI_Rets and XLA_FFI_Attrs
_DATA = 3  # XLA_FFI_Buffer
_METADATA, _VERSION = 3, 3  # XLA_FFI_Metadata_Extension and XLA_FFI_Metadata
_CREATE_ERROR = 6  # XLA_FFI_Api
_ASKS_METADATA, _NOT_FOUND = 1, 5


def handle(k: Kernel, frame_address: Value, *, context_address: int) -> Value:
    """Run the routine whose key is the call's one attribute. Returns an error, or null."""
    context, frame = View.at(constant(context_address), I64), View.at(frame_address, I64)
    extension, asks_metadata, error = frame[_EXTENSION].follow(I64), k.var(0), k.var(0)
    with k.when(extension.address.differs(0)):
        asks_metadata.value = extension[1].of(I32).scalar().equals(_ASKS_METADATA).to(I64)
    for is_query in k.branch(asks_metadata.value.differs(0)):
        if is_query:
            extension[_METADATA].follow(I64)[_VERSION].store(MAJOR_VERSION | _MINOR_VERSION << 32)
            continue
        registry = context[REGISTRY].follow(I64)
        key = frame[_ATTRIBUTES + _VALUES].follow(I64).follow(I64)[1].follow(I64).scalar()
        with locking(k, registry):
            routine = View.at(find_routine(k, registry, key), I64)
            for is_known in k.branch(routine.address.differs(0)):
                if is_known:
                    _list_buffers(k, frame, routine[ROUTINE.buffers].follow(I64))
                    has_weights = routine[ROUTINE.digesting].scalar().differs(0)
                    run_routine(k, registry, routine, has_weights)
                else:
                    error.value = _new_error(k, frame, context[UNKNOWN_KEY].scalar())
    return error.value


def _list_buffers(k: Kernel, frame: View, buffers: View) -> None:
    for group in frame[_OPERANDS:], frame[_RESULTS:]:
        count, items = group[_COUNT].scalar(), group[_ITEMS].follow(I64)
        for i in k.loop(count):
            buffers[i].store(items[i].follow(I64)[_DATA].scalar())
        buffers = buffers[count:]


def _new_error(k: Kernel, frame: View, text: Value) -> Value:
    arguments = k.local(4, element=I64)  # XLA_FFI_Error_Create_Args
    words: list[Index] = [28, 0, text, _NOT_FOUND]  # its size, no extension, a message and a code
    for position, word in enumerate(words):
        arguments[position].store(word)
    return k.call(frame[_API].follow(I64)[_CREATE_ERROR].scalar(), arguments.address)
