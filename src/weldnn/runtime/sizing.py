"""Replays a plan's arithmetic on sizes in native code.

A plan's words start with a `Header`. They end with the rows of that arithmetic, and then the
patches: each an open word's position and its row. A copy for some sizes ends with the results.
"""

from weldnn.core.sizes.size import LARGEST_PRODUCT, Opcode
from weldnn.jit import F64, I64, Kernel, Value, View, maximum, minimum, select
from weldnn.runtime.words import HEADER


def fit_to_sizes(k: Kernel, plan: View, sizes: View, sized: View) -> Value:
    """Copy a plan's words to `sized`, and patch them. Returns false if the sizes fail a guard."""
    length, rows, patches = (plan[field].scalar() for field in HEADER[:3])
    results, row, is_wrong = sized[length:], k.var(0), k.var(0)
    with k.repeat() as leave_if:
        leave_if((row.value >= rows) | (is_wrong.value > 0))
        result, fails = _evaluate(k, plan[length + 3 * row.value :], sizes, results)
        results[row.value].store(result)
        row.value, is_wrong.value = row.value + 1, fails
    with k.when(is_wrong.value.equals(0)):
        copy_words(k, plan, sized, length)
        pairs = plan[length + 3 * rows :]
        for pair in k.loop(0, 2 * patches, 2):
            sized[pairs[pair].scalar()].store(results[pairs[pair + 1].scalar()].scalar())
    return is_wrong.value.equals(0)


def _evaluate(k: Kernel, row: View, sizes: View, results: View) -> tuple[Value, Value]:
    """A row's result, and 1 if it is a guard that fails."""
    code, first, second = (row[field].scalar() for field in range(3))
    result, fails = k.var(first), k.var(0)
    with k.when(code.equals(Opcode.SYMBOL)):
        result.value = sizes[first].scalar()
    with k.when(code > Opcode.SYMBOL):
        a, b = results[first].scalar(), results[second].scalar()
        with k.when(code.equals(Opcode.DIVIDE) | code.equals(Opcode.MODULO)):  # b > 0, by a guard
            quotient = select(a < 0, -((b - 1 - a) // b), a // b)
            result.value = select(code.equals(Opcode.DIVIDE), quotient, a - quotient * b)
        for wanted, number in {
            Opcode.ADD: a + b,
            Opcode.SUBTRACT: a - b,
            Opcode.MULTIPLY: a * b,
            Opcode.MINIMUM: minimum(a, b),
            Opcode.MAXIMUM: maximum(a, b),
        }.items():
            result.value = select(code.equals(wanted), number, result.value)
        product = a.to(F64) * b.to(F64)
        for wanted, holds in {
            Opcode.MULTIPLY: (product <= LARGEST_PRODUCT) & (product >= -LARGEST_PRODUCT),
            Opcode.IS_LESS: a < b,
            Opcode.IS_NO_LESS: a >= b,
            Opcode.IS_EQUAL: a.equals(b),
            Opcode.IS_UNEQUAL: a.differs(b),
        }.items():
            fails.value |= (code.equals(wanted) & ~holds).to(I64)
    return result.value, fails.value


def copy_words(k: Kernel, src: View, dst: View, words: Value) -> None:
    for first in k.loop(0, words - words % 8, 8):
        dst[first].store(src[first].load(lanes=8))
    for word in k.loop(words - words % 8, words):
        dst[word].store(src[word].scalar())
