"""A workspace: a plan that is fitted to some sizes, and the memory to run it in.

A model has as many as it has had calls at once. Each keeps its latest sizes and its largest memory,
so a warm call allocates nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from weldnn.exporter.interface import Status
from weldnn.exporter.native.common import (
    ANONYMOUS,
    MAP_FAILED,
    PRIVATE,
    READ,
    WRITE,
    FailIf,
    enter,
    fallible,
    new_call,
    prefer_huge_pages,
    rows_of,
)
from weldnn.exporter.native.layout import MODEL, PLAN, TENSOR_ROW, WORKSPACE, Contents
from weldnn.jit import I32, I64, Index, Kernel, Value, Variable, View, constant, select
from weldnn.jit.system import atomic_load, atomic_store, call_c, compare_and_swap, in_block
from weldnn.runtime.memory import HUGE_PAGE
from weldnn.runtime.words import DONE, HEADER


class Workspace:
    """After its `WorkspaceWords` come the sizes, each tensor's bytes, the faults and the words."""

    def __init__(self, k: Kernel, contents: Contents, words: View) -> None:
        self._k, self._contents, self._words = k, contents, words
        self._sizes = words[len(WORKSPACE) :]
        self.tensor_bytes = self._sizes[len(contents.ranges) :]
        self.faults = self.tensor_bytes[contents.tensors.rows :]
        self.sized_words = self.faults[2 * contents.faults :]

    @staticmethod
    def length(contents: Contents) -> int:
        """In words."""
        counts = len(contents.ranges), contents.tensors.rows, 2 * contents.faults
        return len(WORKSPACE) + sum(counts) + contents.sized_words

    @property
    def plan(self) -> View:
        return self._words[WORKSPACE.plan].follow(I64)

    def size(self, word: View) -> Value:
        """The number that a size in one of the plan's tables stands for."""
        size, results = word.scalar(), self.sized_words[self.sized_words[HEADER.words].scalar() :]
        number = self._k.var(size)
        with self._k.when(size < 0):
            number.value = results[~size].scalar()
        return number.value

    def shape(self, tensor: Index) -> Iterator[tuple[Value, Value]]:
        """Loop over a tensor's axes, with their sizes."""
        row, sizes = (
            rows_of(self._contents.tensors)[tensor],
            in_block(self.plan[PLAN.shapes].scalar()),
        )
        for axis in self._k.loop(row[TENSOR_ROW.rank].scalar()):
            yield axis, self.size(sizes[row[TENSOR_ROW.first_size].scalar() + axis])

    def fit(self, plans: View, sizes: View, fail_if: FailIf) -> None:
        """Choose the plan for these sizes and fit it to them, unless that was done last."""
        k, is_new = self._k, self.plan.address.equals(0)
        for number in range(len(self._contents.ranges)):
            is_new |= sizes[number].scalar().differs(self._sizes[number].scalar())
            self._sizes[number].store(sizes[number].scalar())
        with k.when(is_new):
            self._words[WORKSPACE.plan].store(0)
            self._choose_plan(plans)
            fail_if(self.plan.address.equals(0), Status.BAD_SIZES)
            for tensor in k.loop(self._contents.tensors.rows):
                nbytes = k.var(
                    rows_of(self._contents.tensors)[tensor, TENSOR_ROW.itemsize].scalar()
                )
                for _, size in self.shape(tensor):
                    nbytes.value *= size
                self.tensor_bytes[tensor].store(nbytes.value)

    def memory(self, nbytes: Value, fail_if: FailIf) -> Value:
        """The address of at least so many bytes."""
        k, words = self._k, self._words
        with k.when(nbytes > words[WORKSPACE.nbytes].scalar()):
            _unmap(k, words)
            whole_pages = (nbytes + HUGE_PAGE - 1) // HUGE_PAGE * HUGE_PAGE
            nbytes = select(nbytes >= HUGE_PAGE // 2, whole_pages, nbytes)
            memory = call_c(I64, "mmap", 0, nbytes, READ | WRITE, PRIVATE | ANONYMOUS, -1, 0)
            fail_if(memory.equals(MAP_FAILED), Status.NO_MEMORY)
            prefer_huge_pages(memory, nbytes)
            words[WORKSPACE.memory].store(memory)
            words[WORKSPACE.nbytes].store(nbytes)
        return words[WORKSPACE.memory].scalar()

    def _choose_plan(self, plans: View) -> None:
        """Take the first whose box has the sizes, and whose guards they pass."""
        k, contents = self._k, self._contents
        for row in k.loop(contents.choices.rows):
            choice, may_serve = rows_of(contents.choices)[row], self.plan.address.equals(0)
            for number, values in enumerate(contents.ranges):
                size = self._sizes[number].scalar()
                first, last = (choice[1 + 2 * number + end].scalar() for end in range(2))
                may_serve &= (size >= first) & (size <= last) & ((size - first) % values.step < 1)
            with k.when(may_serve):
                plan = in_block(choice.scalar())
                words, sized = plans[plan[PLAN.words].scalar() :], self.sized_words
                call = new_call(k, words=words, sizes=self._sizes, sized_words=sized, last_step=0)
                with k.when(enter(k, contents, call).equals(DONE)):
                    self._words[WORKSPACE.plan].store(plan.address)


@contextmanager
def fitted_workspace(
    k: Kernel, contents: Contents, model: View, sizes: Value, status: Variable
) -> Iterator[tuple[Workspace, FailIf]]:
    """Run the body with a workspace of its own, unless `status` tells why there is none."""
    taken = k.var(0)
    with fallible(k, status) as fail_if:
        fail_if(model.address.equals(0), Status.BAD_ARGUMENT)
        if contents.ranges:
            fail_if(sizes.equals(0), Status.BAD_ARGUMENT)
        taken.value = _take(k, contents, model)
        fail_if(taken.value.equals(0), Status.NO_MEMORY)
        workspace = Workspace(k, contents, View.at(taken.value, I64))
        workspace.fit(model[contents.first_plan :], View.at(sizes, I64), fail_if)
        yield workspace, fail_if
    with k.when(taken.value.differs(0)):
        atomic_store(View.at(taken.value, I64)[WORKSPACE.is_taken], 0)


def free_workspaces(k: Kernel, model: View) -> None:
    address = k.var(model[MODEL.workspaces].scalar())
    with k.repeat() as leave_if:
        leave_if(address.value.equals(0))
        words = View.at(address.value, I64)
        address.value = words[WORKSPACE.next].scalar()
        _unmap(k, words)
        call_c(I32, "free", words)


def _take(k: Kernel, contents: Contents, model: View) -> Value:
    """The address of the first free workspace, or of a new one. It is null without memory."""
    link, address = k.var(model[MODEL.workspaces].address), k.var(0)
    with k.repeat() as leave_if:
        pointer = View.at(link.value, I64)
        with k.when(atomic_load(pointer).equals(0)):
            new = call_c(I64, "calloc", Workspace.length(contents), 8)
            with k.when(~compare_and_swap(pointer, constant(0), new)):
                call_c(I32, "free", new)
        address.value = atomic_load(pointer)
        leave_if(address.value.equals(0))
        words = View.at(address.value, I64)
        leave_if(compare_and_swap(words[WORKSPACE.is_taken], constant(0), constant(1)))
        link.value = words[WORKSPACE.next].address
    return address.value


def _unmap(k: Kernel, words: View) -> None:
    with k.when(words[WORKSPACE.nbytes].scalar() > 0):
        call_c(I32, "munmap", words[WORKSPACE.memory].scalar(), words[WORKSPACE.nbytes].scalar())
        words[WORKSPACE.nbytes].store(0)
