"""The native kernel of weldnn's operator in TensorFlow, on TensorFlow's C interface.

It finds a routine by the operator's attribute and its inputs' shapes. Python is asked only for a
routine that is missing.
"""

from collections.abc import Iterator

from weldnn.framework.native.code import find_routine, locking, results_of, run_routine
from weldnn.framework.native.words import ROUTINE
from weldnn.jit import I32, I64, Index, Kernel, Value, View, constant

REGISTRY, FIND_MISSING, ATTRIBUTE, FIRST_FUNCTION = range(4)
"""The words of the kernel's context. The addresses of `FUNCTIONS` end it."""
FUNCTIONS = (
    "TF_AllocateOutput",
    "TF_DeleteStatus",
    "TF_DeleteTensor",
    "TF_Dim",
    "TF_ExpectedOutputDataType",
    "TF_ForwardInputOrAllocateOutput",
    "TF_GetCode",
    "TF_GetInput",
    "TF_NewStatus",
    "TF_NumDims",
    "TF_NumInputs",
    "TF_OpKernelConstruction_GetAttrInt64",
    "TF_OpKernelContext_Failure",
    "TF_TensorData",
)
_MIXER = 0x2545F4914F6CDD1D


def create(k: Kernel, construction: Value, *, context_address: int) -> Value:
    """A kernel's state is the number in its attribute."""
    api, number = _Api(k, context_address), k.local(1, element=I64)
    name = api.context[ATTRIBUTE].scalar()
    api.call("TF_OpKernelConstruction_GetAttrInt64", construction, name, number.address, api.status)
    api.call("TF_DeleteStatus", api.status)
    return number.scalar()


def compute(k: Kernel, number: Value, call: Value, *, context_address: int) -> None:
    api = _Api(k, context_address)
    registry, key = api.context[REGISTRY].follow(I64), _key(api, number, call)
    with locking(k, registry):
        found = k.var(find_routine(k, registry, key))
        with k.when(found.value.equals(0)):
            find_missing = api.context[FIND_MISSING].scalar()
            found.value = k.call(find_missing, number, key, call, api.status)
        routine = View.at(found.value, I64)
        with k.when(routine.address.differs(0)):
            buffers = routine[ROUTINE.buffers].follow(I64)
            for position, tensor in api.inputs(call):
                buffers[position].store(api.call("TF_TensorData", tensor))
            _allocate_results(api, call, routine)
            with k.when(api.has_succeeded()):
                run_routine(k, registry, routine, _hold_weights(api, call, routine))
    with k.when(~api.has_succeeded()):
        api.call("TF_OpKernelContext_Failure", call, api.status)
    api.call("TF_DeleteStatus", api.status)


class _Api:
    """TensorFlow's functions, and a status for them."""

    def __init__(self, k: Kernel, context_address: int) -> None:
        self.k, self.context = k, View.at(constant(context_address), I64)
        self.status = self.call("TF_NewStatus")

    def call(self, name: str, *arguments: Index) -> Value:
        return self.k.call(
            self.context[FIRST_FUNCTION + FUNCTIONS.index(name)].scalar(), *arguments
        )

    def call_for_int(self, name: str, *arguments: Index) -> Value:
        return self.call(name, *arguments) & 0xFFFFFFFF

    def has_succeeded(self) -> Value:
        return self.call_for_int("TF_GetCode", self.status).equals(0)

    def inputs(self, call: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over the inputs' positions and handles. Their memory outlives the handles."""
        handle = self.k.local(1, element=I64)
        for position in self.k.loop(self.call_for_int("TF_NumInputs", call)):
            self.call("TF_GetInput", call, position, handle.address, self.status)
            yield position, handle.scalar()
            self.call("TF_DeleteTensor", handle.scalar())


def _key(api: _Api, number: Value, call: Value) -> Value:
    """A hash of the attribute and of all shapes, which is never 0."""
    key = api.k.var(number)

    def mix(word: Value) -> None:
        product = (key.value + word) * _MIXER
        key.value = product ^ (product >> 32 & 0xFFFFFFFF)

    for _, tensor in api.inputs(call):
        rank = api.call_for_int("TF_NumDims", tensor)
        mix(rank)
        for axis in api.k.loop(rank):
            mix(api.call("TF_Dim", tensor, axis))
    return key.value | 1


def _hold_weights(api: _Api, call: Value, routine: View) -> Value:
    """Keep each weight's tensor, and return whether any is another than the one that was kept.

    TensorFlow copies a variable's tensor before it writes to one that is held. So a weight at the
    same address is unchanged, and need not be read for a digest.
    """
    k, held = api.k, routine[ROUTINE.held].follow(I64)
    buffers, changes = routine[ROUTINE.buffers].follow(I64), k.var(0)
    for pair in k.loop(0, 2 * routine[ROUTINE.held_count].scalar(), 2):
        position, handle, address = held[pair].scalar(), held[pair + 1], k.var(0)
        with k.when(handle.scalar().differs(0)):
            address.value = api.call("TF_TensorData", handle.scalar())
        with k.when(address.value.differs(buffers[position].scalar())):
            api.call("TF_DeleteTensor", handle.scalar())
            api.call("TF_GetInput", call, position, handle.address, api.status)
            changes.value = 1
    return changes.value.differs(0)


def _allocate_results(api: _Api, call: Value, routine: View) -> None:
    """An arena that nothing else refers to is overwritten. One that a tape keeps is copied."""
    k, operands = api.k, routine[ROUTINE.operand_count].scalar()
    results, buffers = routine[ROUTINE.result_count].scalar(), routine[ROUTINE.buffers].follow(I64)
    last_operand = k.local(2, element=I32)
    last_operand.store((operands - 1).to(I32))
    reused = results - routine[ROUTINE.reuses_last_operand].scalar()
    for i, nbytes, rank, sizes in results_of(k, routine):
        tensor = k.var(0)
        with k.when(api.has_succeeded()):
            for reuses in k.branch(i.equals(reused)):
                if reuses:
                    source, taken = (last_operand.address, 1), last_operand[1].address
                    arguments = call, *source, i, sizes, rank, taken, api.status
                    tensor.value = api.call("TF_ForwardInputOrAllocateOutput", *arguments)
                else:
                    dtype = api.call_for_int("TF_ExpectedOutputDataType", call, i)
                    form = dtype, sizes, rank, nbytes
                    tensor.value = api.call("TF_AllocateOutput", call, i, *form, api.status)
        with k.when(tensor.value.differs(0)):
            buffers[operands + i].store(api.call("TF_TensorData", tensor.value))
            api.call("TF_DeleteTensor", tensor.value)
