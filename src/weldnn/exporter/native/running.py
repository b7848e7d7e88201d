"""`net_run`, `net_input`, `net_output` and `net_error`."""

from weldnn.core.target import Target
from weldnn.exporter.interface import TENSOR, Errno, Status
from weldnn.exporter.native.common import FailIf, c_int, enter, new_call, rows_of
from weldnn.exporter.native.layout import MODEL, PLAN, TENSOR_ROW, Contents
from weldnn.exporter.native.team import live_team
from weldnn.exporter.native.workspace import Workspace, fitted_workspace
from weldnn.exporter.targets import target_name
from weldnn.jit import I64, Kernel, Value, View, select
from weldnn.jit.system import c_string, call_c, in_block
from weldnn.runtime.words import CALL, HEADER


def run_model(
    k: Kernel, address: Value, sizes: Value, inputs: Value, outputs: Value, *, contents: Contents
) -> Value:
    model, status = View.at(address, I64), k.var(Status.OK)
    with fitted_workspace(k, contents, model, sizes, status) as (workspace, fail_if):
        plan, team = workspace.plan, k.var(0)
        with k.when(plan[PLAN.is_shared].scalar().differs(0)):
            team.value = live_team(model).address
        code = model[MODEL.addresses :]
        words, faults, buffers = workspace.sized_words, workspace.faults, code[contents.code.rows :]
        call = new_call(
            k,
            slots=contents.tensors.rows,
            words=words,
            code=code[plan[PLAN.code].scalar()],
            constants=buffers[plan[PLAN.constants].scalar()],
            prepared=buffers[plan[PLAN.prepared].scalar()],
            team=team.value,
            faults=faults,
        )
        slots = call[len(CALL) :]
        _fill_slots(k, slots, inputs, range(contents.inputs), fail_if)
        _fill_slots(k, slots, outputs, range(contents.inputs, contents.tensors.rows), fail_if)
        _check_slots(k, contents, slots, workspace, fail_if)

        arena, scratch = (workspace.size(plan[n]) for n in (PLAN.arena_bytes, PLAN.scratch_bytes))
        memory = workspace.memory(arena + model[MODEL.threads].scalar() * scratch, fail_if)
        call[CALL.arena].store(memory)
        call[CALL.scratch].store(memory + arena)
        call[CALL.scratch_bytes].store(scratch)
        with k.when(enter(k, contents, call).differs(0)):
            statuses = in_block(plan[PLAN.statuses].scalar())
            for kind in k.loop(words[HEADER.faults].scalar()):
                fail_if(faults[2 * kind].scalar().differs(0), statuses[kind].scalar())
    return status.value


def describe_tensor(
    k: Kernel,
    address: Value,
    sizes: Value,
    index: Value,
    result: Value,
    *,
    contents: Contents,
    tensors: range,
) -> Value:
    """`tensors` are the numbers of the inputs or of the outputs, among both."""
    status, fields = k.var(Status.OK), View.at(result, I64)
    with fitted_workspace(k, contents, View.at(address, I64), sizes, status) as (
        workspace,
        fail_if,
    ):
        fail_if(result.equals(0) | ~c_int(index).within(len(tensors)), Status.BAD_ARGUMENT)
        tensor = tensors.start + c_int(index)
        row = rows_of(contents.tensors)[tensor]
        fields[TENSOR.name].store(in_block(row[TENSOR_ROW.name].scalar()).address)
        fields[TENSOR.type].store(in_block(row[TENSOR_ROW.type].scalar()).address)
        fields[TENSOR.nbytes].store(workspace.tensor_bytes[tensor].scalar())
        fields[TENSOR.rank].store(row[TENSOR_ROW.rank].scalar())
        for axis, size in workspace.shape(tensor):
            fields[TENSOR.shape + axis].store(size)
    return status.value


def error_text(k: Kernel, code: Value, *, contents: Contents, target: Target) -> Value:
    texts: dict[int, str] = {
        Status.OK: "no error",
        Status.BAD_ARGUMENT: "a pointer is NULL, there is no such tensor, or an output overlaps "
        "another tensor",
        Status.BAD_SIZES: "the model does not take these sizes, or was not exported for them",
        Status.NO_MEMORY: "there is not enough memory",
        **{Status.BAD_DATA - kind: text for kind, text in enumerate(contents.messages)},
        Errno.EBADMSG: "the weights file is damaged, or comes from another export",
        Errno.ENOTSUP: f"the model was exported for {target_name(target)}, "
        "which this processor does not run",
    }
    code, text = c_int(code), k.var(c_string("no such status"))
    with k.when(code > 0):
        text.value = call_c(I64, "strerror", code)
    for known, message in texts.items():
        text.value = select(code.equals(int(known)), c_string(message), text.value)
    return text.value


def _fill_slots(k: Kernel, slots: View, pointers: Value, tensors: range, fail_if: FailIf) -> None:
    if tensors:
        fail_if(pointers.equals(0), Status.BAD_ARGUMENT)
        for number in k.loop(len(tensors)):
            slots[tensors.start + number].store(View.at(pointers, I64)[number].scalar())


def _check_slots(
    k: Kernel, contents: Contents, slots: View, workspace: Workspace, fail_if: FailIf
) -> None:
    """An output that overlapped another tensor would give wrong results without any sign."""

    def bounds(tensor: Value) -> tuple[Value, Value]:
        start = slots[tensor].scalar()
        return start, start + workspace.tensor_bytes[tensor].scalar()

    for tensor in k.loop(contents.tensors.rows):
        start, end = bounds(tensor)
        with k.when(start < end):
            fail_if(start.equals(0), Status.BAD_ARGUMENT)
            for other in k.loop(select(tensor < contents.inputs, 0, tensor)):
                other_start, other_end = bounds(other)
                overlaps = (other_start < end) & (start < other_end) & (other_start < other_end)
                fail_if(overlaps, Status.BAD_ARGUMENT)
