"""Runs a network as partitions: each is a graph of kernels and the fallbacks that follow it."""

import hashlib
import pickle
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from inspect import currentframe
from itertools import count, takewhile
from traceback import walk_stack
from typing import Any

import numpy as np

from weldnn.api.model.model import Model
from weldnn.api.model.saved import InnerPlans
from weldnn.api.model.source import (
    Continuation,
    ModelSource,
    OpenTensor,
    Partition,
    Tensors,
    determines_shapes,
)
from weldnn.core.arrays import Shape, check_size
from weldnn.core.dtype import HALVES
from weldnn.core.errors import ModelError
from weldnn.core.sizes.arrays import OpenArray, size_array
from weldnn.core.sizes.symbolic import is_open
from weldnn.core.stored.derivations import from_sizes
from weldnn.core.stored.state import State
from weldnn.graph.ir import Graph
from weldnn.onnx.fallback.loops import LOOP_OPERATORS
from weldnn.onnx.fallback.runner import ALWAYS_IN_PYTHON, FallbackRunner
from weldnn.onnx.finish import Finish, length_of
from weldnn.onnx.network import Network, Operation, blaming, with_branches
from weldnn.onnx.operators.registry import MAX_AXES, Trimmed
from weldnn.onnx.partition.assignment import Assignment, assign_partitions
from weldnn.onnx.partition.support import (
    SHAPED_BY_DATA,
    find_fallbacks,
    find_shape_determining,
    find_unsupported,
)
from weldnn.onnx.partition.translator import Context, Translator
from weldnn.onnx.read.dtypes import infer_dtypes
from weldnn.onnx.read.stored import network_state

_BYTES_PER_NAME = 100  # about what a partition's lists and dicts take
_MOST_ASSIGNMENTS = 16

_Overridden = tuple[str, ...]
"""The inputs with a default that a run gives. Each such choice has an `Assignment` of its own."""


class Partitioner:
    """Analyses a network once at load, and builds its partitions for each new plan.

    A partition calls back only with plain data, such as the numbers of operations, so that it can
    be saved.
    """

    def __init__(
        self,
        network: Network,
        strict: bool,
        disable: Collection[str] = (),
        *,
        has_warned: bool = False,
        outermost: "Partitioner | None" = None,
        inner_plans: InnerPlans | None = None,
    ) -> None:
        """For a loop's body, `outermost` is the model's partitioner, which warns only once."""
        self._disable, self._outermost = sorted(disable), outermost
        self._inner_plans, self._body_numbers = inner_plans, count()
        dtypes = infer_dtypes(network)
        unsupported = find_unsupported(network.operations, dtypes)
        runner = FallbackRunner(network.opsets, dtypes)
        self._context = Context(dtypes, runner, unsupported)
        self._strict, self.has_warned = strict, has_warned
        self._outputs = [info.name for info in network.outputs]
        self._defaults = frozenset(info.name for info in network.overridable)
        operations, self._constants = self._fold(network)
        folded = replace(network, operations=operations, constants=self._constants)
        # A run may override a default, and then needs the nodes that were folded from it.
        self._network = network if self._defaults else folded
        self.shape_determining = find_shape_determining(network.operations, unsupported)
        fallbacks = find_fallbacks(operations, unsupported, self._constants, self.shape_determining)
        self._report(fallbacks)
        # A fallback in a branch or a loop's body is checked only when a run reaches it.
        sure_to_run = frozenset(() if outermost else operations)
        for operation in fallbacks:
            if operation in sure_to_run or operation.type in LOOP_OPERATORS:
                runner.prepare(operation, self._constants, self._load_body)
        self._fallback_lines = runner.describe(fallbacks)
        self._assignment = assign_partitions(operations, self._constants, self._outputs, fallbacks)
        self._other_assignments: dict[_Overridden, Assignment] = {}
        self.known_shapes = self._translate_fixed_shapes(network)

    def model_source(self) -> ModelSource:
        network = self._network
        return ModelSource(
            network.inputs,
            network.outputs,
            self.first_partition,
            self._state,
            network.overridable,
            self.shape_determining,
            network.metadata,
        )

    def _state(self) -> tuple[str, State]:
        settings = {"strict": self._strict, "disable": self._disable}
        return "onnx", network_state(self._network) | settings

    def _load_body(self, network: Network) -> tuple[Model, list[str]]:
        outermost = self._outermost or self
        body = Partitioner(network, self._strict, self._disable, outermost=outermost)
        source, inner_plans = body.model_source(), outermost._inner_plans
        saved = inner_plans(next(outermost._body_numbers), source) if inner_plans else None
        return Model(source, self._disable, saved=saved), body._fallback_lines

    def _translate_fixed_shapes(self, network: Network) -> dict[str, Shape]:
        """If the file fixes every input's shape, translate now, so that errors come at load.

        Returns the outputs' shapes if the model is then one partition, and otherwise nothing.
        """
        names = {info.name for info in (*network.inputs, *network.overridable)}
        if names & self.shape_determining or not all(info.is_fixed for info in network.inputs):
            return {}  # a run may choose other branches and shapes
        zeros = {}
        for info in network.inputs:
            shape: Any = info.shape
            with blaming(f"input {info.name!r}"):
                check_size("it", shape)
                zeros[info.name] = np.broadcast_to(np.zeros((), info.dtype), shape)
        graph, partition = self.first_partition(zeros)
        has_open_default = not all(info.is_fixed for info in network.overridable)
        if partition.finish or partition.following or has_open_default:
            return {}
        return {name: y.shape for name, y in zip(partition.outputs, graph.outputs, strict=True)}

    def _fold(self, network: Network) -> tuple[list[Operation], Tensors]:
        """Fold constants. Returns the remaining operations, and the constants that they read."""
        known = dict(network.constants)
        translator = Translator(self._context, known, {}, {})
        operations = translator.fold(network.operations, may_not_run=bool(self._outermost))
        read = {name for operation in with_branches(operations) for name in operation.reads}
        read.update(self._outputs)
        return operations, {name: known[name] for name in known if name in read}

    def _report(self, fallbacks: Mapping[Operation, str]) -> None:
        """Warn of fallbacks once, or with `strict` raise."""
        if self._outermost:
            self._outermost._report(fallbacks)
            return
        fallbacks = {
            op: reason for op, reason in fallbacks.items() if op.type not in ALWAYS_IN_PYTHON
        }
        if fallbacks and self._strict:
            operation, reason = next(iter(fallbacks.items()))
            raise ModelError(f"{operation}: {reason}, and strict=True refuses the fallback")
        if fallbacks and not self.has_warned:
            self.has_warned = True
            types = ", ".join(sorted({operation.type for operation in fallbacks}))
            warnings.warn(
                f"weldnn runs some nodes in NumPy, which is slow: {types}. "
                "model.explain() says which and why.",
                stacklevel=_callers_stacklevel(),
            )

    def first_partition(self, given: Mapping[str, Any]) -> tuple[Graph, Partition]:
        return self._partition(tuple(sorted(self._defaults.intersection(given))), 0, [], {}, given)

    def _assignment_for(self, overridden: _Overridden) -> Assignment:
        assignment = self._other_assignments.get(overridden) if overridden else self._assignment
        if not assignment:
            operations, unsupported = self._network.operations, self._context.unsupported
            constants = {n: x for n, x in self._network.constants.items() if n not in overridden}
            fallbacks = find_fallbacks(operations, unsupported, constants, self.shape_determining)
            assignment = assign_partitions(operations, constants, self._outputs, fallbacks)
            if len(self._other_assignments) >= _MOST_ASSIGNMENTS:
                self._other_assignments.clear()
            self._other_assignments[overridden] = assignment
        return assignment

    def _with_own_constants(self, constants: Tensors) -> Tensors:
        """Put the model's constant in place of each `...`."""
        return {n: self._constants[n] if x is ... else x for n, x in constants.items()}

    def _run_fallbacks(
        self, overridden: _Overridden, reasons: dict[int, str], constants: Tensors, tensors: Tensors
    ) -> Tensors:
        operations = self._assignment_for(overridden).numbered
        fallbacks = {operations[number]: reason for number, reason in reasons.items()}
        self._report(fallbacks)  # a saved plan's have not been reported yet
        scope = self._with_own_constants(constants) | tensors
        for operation in fallbacks:
            scope |= self._context.runner.run(operation, scope)
        return scope

    def _partition(
        self,
        overridden: _Overridden,
        number: int,
        left: list[int],
        known: Tensors,
        given: Mapping[str, Any],
    ) -> tuple[Graph, Partition]:
        """Build partition `number` for the `given` tensors.

        `left` are the operations that the one before deferred, and `known` the constants they read.
        """
        assignment, known = self._assignment_for(overridden), self._with_own_constants(known)
        operations = [assignment.numbered[n] for n in left]
        shape_determining: Tensors = {}
        for name, tensor in given.items():
            if isinstance(tensor, OpenTensor) and tensor.elements is not None:
                shape_determining[name] = size_array(tensor.elements, tensor.dtype)
            elif determines_shapes(self.shape_determining, name, tensor):
                shape_determining[name] = from_sizes(tensor.copy())
        if number < len(assignment.operations):
            operations = operations + assignment.operations[number]
            known = known | assignment.constants[number]
        translator = Translator(self._context, known | shape_determining, given, self._constants)
        translator.translate(operations)
        graph = translator.scope.graph
        fallbacks, deferred = translator.fallbacks, translator.deferred
        self._report(fallbacks)
        # What later partitions or the caller need. The dicts serve as ordered sets.
        kept = dict.fromkeys(self._outputs)
        kept |= dict.fromkeys(name for op in with_branches(deferred) for name in op.reads)
        if has_more := number + 1 < len(assignment.operations):
            results = (name for operation in fallbacks for name in operation.outputs)
            available = *given, *translator.known, *translator.computed, *results
            kept |= dict.fromkeys(n for n in available if assignment.last_read.get(n, 0) > number)
        is_last = not (deferred or has_more)
        read = kept | dict.fromkeys(name for operation in fallbacks for name in operation.reads)
        # Open sizes are passed on as tensors, from which the next partition makes new symbols.
        sizes = [name for name in read if isinstance(translator.known.get(name), OpenArray)]
        for name in sizes:
            translator.computed[name] = translator.value_of(name)
            del translator.known[name]
        outputs = [name for name in read if name in translator.computed]
        to_trim = {name: translator.to_trim[name] for name in outputs if name in translator.to_trim}
        graph.outputs = [translator.computed[name] for name in outputs]
        graph.outputs += [result.length for result in to_trim.values()]
        constants = {name: translator.known[name] for name in read if name in translator.known}
        folded = {name: x for name, x in constants.items() if x is not self._constants.get(name)}
        passed = {name: folded.get(name, ...) for name in constants}
        following = None
        if not is_last:
            tensors = {**given, **translator.computed}
            found = {n: _open_axes(tensors[n], to_trim.get(n)) for n in read if n in tensors}
            for operation in fallbacks:  # any axis of its results may depend on an open size
                if operation.type in SHAPED_BY_DATA or any(map(found.get, operation.reads)):
                    found |= dict.fromkeys(operation.outputs, tuple(range(MAX_AXES)))
            open_axes = {name: found[name] for name in kept if found.get(name)}
            left = [assignment.numbers[operation] for operation in deferred]
            build = partial(self._partition, overridden, number + 1, left, passed)
            contents = [(n, _digest_of(x) if n in folded else None) for n, x in constants.items()]
            identity = repr((overridden, number, left, open_axes, sizes, contents))
            key = hashlib.sha256(identity.encode()).hexdigest()
            following = Continuation(build, open_axes, frozenset(sizes), key)
        dtypes = self._context.dtypes
        reasons = {assignment.numbers[operation]: why for operation, why in fallbacks.items()}
        finish = Finish(
            {name: result.axis for name, result in to_trim.items()},
            {name: dtypes[name] for name in outputs if dtypes.get(name) in HALVES},
            partial(self._run_fallbacks, overridden, reasons, passed) if fallbacks else None,
            {name: constants[name] for name in kept if is_last and name in constants},
            [name for name in kept if is_last or name not in constants],
            frozenset(outputs) if is_last else None,
        )
        is_plain = not (to_trim or finish.narrowed or fallbacks) and kept.keys() <= {*outputs}
        return graph, Partition(
            {value.name: value.dtype for value in graph.inputs},
            [*outputs, *map(length_of, to_trim)],
            None if is_last and is_plain else finish,
            self._context.runner.describe(fallbacks),
            following,
            _BYTES_PER_NAME * len(read)
            + sum(getattr(array, "nbytes", 0) for array in folded.values()),
            next(_reasons_for_python(translator, operations), ""),
        )


def _reasons_for_python(translator: Translator, operations: list[Operation]) -> Iterator[str]:
    for operation, reason in translator.fallbacks.items():
        yield f"{operation} runs in Python: {reason}"
    for operation in with_branches(operations) if translator.to_trim else ():
        if not translator.to_trim.keys().isdisjoint(operation.outputs):
            yield f"{operation} has a result whose size depends on the data"
    for operation in translator.deferred:
        yield f"{operation} takes a shape or a branch from the data"


def _callers_stacklevel() -> int:
    """The `stacklevel` of the first caller outside weldnn."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    return len([*takewhile(lambda name: name.startswith("weldnn."), names)])


def _open_axes(tensor: Any, trimming: Trimmed | None) -> Shape:
    sizes = enumerate(getattr(tensor, "shape", ()))
    return tuple(a for a, size in sizes if is_open(size) or (trimming and a == trimming.axis))


def _digest_of(tensor: Any) -> Hashable:
    """It is equal only for equal constants, in any process."""
    if not isinstance(tensor, np.ndarray) or tensor.dtype == object:
        return hashlib.sha256(pickle.dumps(tensor)).digest()
    return tensor.shape, tensor.dtype, hashlib.sha256(tensor.tobytes()).digest()
