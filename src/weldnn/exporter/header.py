"""The C header of an exported model."""

import json
from collections.abc import Sequence
from string import Template

import numpy as np

from weldnn.core.target import Target
from weldnn.exporter.coverage import Coverage
from weldnn.exporter.interface import Status
from weldnn.exporter.shapes import filled
from weldnn.exporter.targets import target_name
from weldnn.runtime.plan import OpenSize, Slot

_TEMPLATE = Template("""\
// A model that weldnn has exported. Link with $net.o -lpthread -lm.
//
$summary

#ifndef ${NET}_WELDNN_H
#define ${NET}_WELDNN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ${NET}_INPUTS = $inputs,
    ${NET}_OUTPUTS = $outputs,
    ${NET}_SIZES = $sizes,
    ${NET}_MAX_RANK = $rank
};

// Statuses.
enum {
    ${NET}_OK = $OK,
    ${NET}_BAD_ARGUMENT = $BAD_ARGUMENT, // a NULL, no such tensor, or an output that overlaps one
    ${NET}_BAD_SIZES = $BAD_SIZES,
    ${NET}_NO_MEMORY = $NO_MEMORY,
    ${NET}_BAD_DATA = $BAD_DATA // or lower, by node: an input has led to an index out of range
};

typedef struct ${net}_model ${net}_model;

// Tensors are dense, and their last axis varies fastest. The strings are constants.
typedef struct ${net}_tensor {
    const char *name;
    const char *type; // such as "float32", "int64" or "bool"
    size_t bytes;
    int64_t rank;
    int64_t shape[${NET}_MAX_RANK];
} ${net}_tensor;

// Maps and checks $net.weights, which must not be written to until the model is closed.
// threads counts the caller, and 0 means one for each core. A failure returns NULL and sets errno:
// to ENOTSUP if the processor lacks an instruction, and to EBADMSG for a wrong or damaged file.
${net}_model *${net}_open(const char *weights, int threads);

// Returns a status. sizes has the open sizes that are listed above, and is NULL if there are none.
// Many threads may call it at once: one gets the model's threads, and the others work alone.
int ${net}_run(${net}_model *model, const int64_t *sizes,
    const void *const *inputs, void *const *outputs);

// These describe an input or an output at the given sizes, and return a status.
int ${net}_input(${net}_model *model, const int64_t *sizes, int index, ${net}_tensor *tensor);
int ${net}_output(${net}_model *model, const int64_t *sizes, int index, ${net}_tensor *tensor);

// The text for a status, or for the errno that ${net}_open has set.
const char *${net}_error(int code);

// Ends the threads and frees everything, once no other call uses the model. NULL is allowed.
void ${net}_close(${net}_model *model);

#ifdef __cplusplus
}
#endif

#endif
""")


def header(prefix: str, lines: Sequence[str], coverage: Coverage) -> str:
    slots = coverage.plans[0].slots
    return _TEMPLATE.substitute(
        {status.name: status.value for status in Status},
        net=prefix,
        NET=prefix.upper(),
        summary="\n".join(f"// {line}".rstrip() for line in lines),
        inputs=len(coverage.shapes.inputs),
        outputs=len(coverage.outputs),
        sizes=len(coverage.shapes.open),
        rank=max(1, *(len(slot.shape) for slot in slots)),
    )


def summary(coverage: Coverage, target: Target) -> list[str]:
    """The processor, the tensors and the open sizes, in lines that are safe in a C comment."""
    shapes, slots = coverage.shapes, coverage.plans[0].slots
    lines = [f"For Linux on {target_name(target)}.", ""]
    for number, (info, shape) in enumerate(zip(shapes.inputs, shapes.of_inputs, strict=True)):
        sizes = filled(shape, [f"sizes[{size.number}]" for size in shapes.open])
        lines.append(_tensor_line(f"inputs[{number}]", info.name, slots[number], sizes))
    for number, info in enumerate(coverage.outputs):
        slot = len(shapes.inputs) + number
        sizes = [_output_size(coverage, slot, axis) for axis in range(len(slots[slot].shape))]
        lines.append(_tensor_line(f"outputs[{number}]", info.name, slots[slot], sizes))
    lines += [""] * bool(shapes.open)
    served = np.concatenate([points for plan in coverage.plans for points in plan.points])
    for size, least, most in zip(shapes.open, served.min(axis=0), served.max(axis=0), strict=True):
        first, last, step = size.values[0], size.values[-1], size.values.step
        line = f"sizes[{size.number}] {_quoted(size.name)}: from {first} to {last}"
        line += f", in steps of {step}" * (step > 1)
        if (least, most) != (first, last):  # sizes that depend on each other may go further
            line += f"; seen to work from {least} to {most}"
        lines.append(line)
    if coverage.refusal:
        lines += "The model itself rules out some sizes, such as", f"  {_quoted(coverage.refusal)}"
    return lines


def _tensor_line(label: str, name: str, slot: Slot, sizes: Sequence[object]) -> str:
    return f"{label} {_quoted(name)}: {slot.dtype.name} [{', '.join(map(str, sizes))}]"


def _output_size(coverage: Coverage, slot: int, axis: int) -> str:
    """A number or one of the open sizes, if it was that for all sizes tried, and otherwise "?"."""
    candidates = []
    for plan in coverage.plans:
        size, points = plan.slots[slot].shape[axis], np.concatenate(plan.points).T
        if isinstance(size, OpenSize):
            size = plan.arithmetic.result(size.row, filled(coverage.shapes.symbols, [*points]))
        equal = {f"sizes[{n}]" for n, values in enumerate(points) if np.all(values == size)}
        candidates.append(equal | {str(np.min(size))} if np.ptp(size) == 0 else equal)
    return min(set.intersection(*candidates), default="?")


def _quoted(text: str) -> str:
    """In quotes and printable ASCII, so that no text from a model can end or extend a comment."""
    return json.dumps(text).replace("\x7f", "\\u007f")
