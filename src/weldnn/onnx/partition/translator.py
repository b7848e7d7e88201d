"""Translates the operations of one partition into a graph of kernels."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from weldnn.api.model.source import OpenTensor
from weldnn.core.arrays import Array
from weldnn.core.dtype import BYTES, COMPUTED, FLOAT32, HALVES, UINT16
from weldnn.core.errors import ModelError, WeldnnError
from weldnn.core.sizes.arrays import OpenArray
from weldnn.core.sizes.size import settled
from weldnn.core.sizes.trace import attributing
from weldnn.core.stored.derivations import derived
from weldnn.graph.compose import shared_constant
from weldnn.graph.compose.layers import LARGE_TABLE
from weldnn.graph.ir import Value, constant_value
from weldnn.graph.ops.sizes import Numbers
from weldnn.onnx.fallback.runner import FallbackRunner
from weldnn.onnx.finish import trimmed
from weldnn.onnx.network import Dtypes, Operation, blaming
from weldnn.onnx.operators.registry import (
    ELEMENTS,
    TRANSLATIONS,
    Declined,
    Need,
    Scope,
    Trimmed,
    check_shape_limits,
)
from weldnn.onnx.partition.size_arithmetic import as_whole_numbers, compute_symbolically
from weldnn.onnx.partition.support import NEVER_FOLDED
from weldnn.onnx.size_guard import guard_size

_MOST_SPATIAL_AXES = 3
_LIMITED_IN_RANK = frozenset(
    {"Conv", "ConvInteger", "ConvTranspose", "DeformConv", "GridSample", "QLinearConv"}
)


@dataclass
class Context:
    """What all the translations of one model share."""

    dtypes: Dtypes
    runner: FallbackRunner
    unsupported: dict[Operation, str]
    weights: dict[str, Value] = field(default_factory=dict)
    """The graph's value for each of the model's constants that a kernel has read so far."""


class _Deferred(Exception):
    """An operation needs a tensor that only a later partition has."""


class Translator:
    """Sorts operations into the graph's nodes, the fallbacks after it, and those deferred.

    A tensor is `known` while planning, `given` when the partition starts, or `computed` by its
    graph. `permanent` has the known tensors that are the same in every plan.
    """

    def __init__(
        self,
        context: Context,
        known: dict[str, Any],
        given: Mapping[str, Any],
        permanent: Mapping[str, Any],
    ) -> None:
        self.scope, self.known = Scope(context.dtypes), known
        self.computed: dict[str, Value] = {}
        self.to_trim: dict[str, Trimmed] = {}
        """The computed tensors whose length depends on the data."""
        self.fallbacks: dict[Operation, str] = {}
        """What runs after the graph, each with the reason."""
        self.deferred: list[Operation] = []
        """The operations that are left to later partitions."""
        self._deferred_outputs: set[str] = set()
        self._context, self._given, self._permanent = context, given, permanent
        self._values: dict[str, Value] = {}
        self._after_graph: set[str] = set()
        """The tensors that are complete only after the graph has run."""
        self._from_sizes: dict[str, Operation] = {}
        """The computed tensors that depend only on open sizes and constants, with their nodes."""

    def fold(
        self,
        operations: Iterable[Operation],
        kept: Iterable[str] = (),
        *,
        may_not_run: bool = False,
    ) -> list[Operation]:
        """Compute the operations whose inputs are all constants, and return the others.

        Those that write a tensor in `kept` are not folded. If the operations `may_not_run`, one
        that fails is kept too, and fails when a run reaches it.
        """
        remaining, kept = [], frozenset(kept)
        for operation in operations:
            if operation.branches:
                # The If's outputs must stay unknown until a branch is chosen.
                fold_branch = partial(self.fold, kept=operation.outputs, may_not_run=True)
                operation = replace(operation, branches=tuple(map(fold_branch, operation.branches)))
            elif self._is_foldable(operation) and kept.isdisjoint(operation.outputs):
                with suppress(ModelError, MemoryError) if may_not_run else nullcontext():
                    self.known.update(self._fold(operation))
                    continue
            remaining.append(operation)
        return remaining

    def translate(self, operations: Iterable[Operation]) -> None:
        for operation in operations:
            try:
                with attributing(operation):
                    self._translate(operation)
            except Declined as reason:
                self.fallbacks[operation] = str(reason)
                self._after_graph.update(filter(None, operation.outputs))
            except _Deferred:
                self.deferred.append(operation)
                self._deferred_outputs.update(filter(None, operation.outputs))

    def _translate(self, operation: Operation) -> None:
        if operation.branches:
            self._choose_branch(operation)
        elif not self._deferred_outputs.isdisjoint(operation.reads):
            raise _Deferred
        elif self._follows_from_sizes(operation):
            self._translate_sizes(operation)
        elif operation in self._context.unsupported:
            raise Declined(self._context.unsupported[operation])
        elif not self._after_graph.isdisjoint(operation.reads):
            raise _Deferred
        else:
            self._record(self._apply(operation, self.scope))

    def _record(self, results: dict[str, Any]) -> None:
        for name, result in results.items():
            if isinstance(result, Trimmed):
                self.to_trim[name], result = result, result.padded
                self._after_graph.add(name)
            (self.computed if isinstance(result, Value) else self.known)[name] = result

    def _follows_from_sizes(self, operation: Operation) -> bool:
        is_available = all(
            name in self.known or name in self._from_sizes for name in operation.reads
        )
        return is_available and self._may_fold(operation)

    def _translate_sizes(self, operation: Operation) -> None:
        """Translate an operation on sizes and constants, in the first way that works.

        The ways are: folding, arithmetic on symbols, kernels, and folding with the sizes pinned.
        """
        if self._is_foldable(operation) and not any(
            isinstance(self.known[name], OpenArray) for name in operation.reads
        ):
            self.known.update(self._fold(operation))
            return
        inputs = {
            name: self.known[name]
            if name in self.known
            else as_whole_numbers(self._from_sizes[name], operation, self.known)
            for name in operation.reads
        }
        if results := compute_symbolically(operation, inputs, self._fold_with):
            self.known.update(results)
            return
        if operation not in self._context.unsupported:
            with suppress(Declined):
                results = self._apply(operation, self.scope)
                if not any(isinstance(result, Trimmed) for result in results.values()):
                    self._record(results)
                    self._from_sizes |= {n: operation for n in results if n in self.computed}
                    return
        self.known.update(self._fold_with(operation, {n: self._pinned(n) for n in operation.reads}))

    def _pinned(self, name: str) -> Any:
        """The values of a tensor that depends on open sizes. This pins them to the present ones."""
        arrays: dict[str, Any] = {}
        pending = [name]
        while pending:
            if (top := pending[-1]) in arrays:
                pending.pop()
            elif top in self.known:
                tensor = self.known[top]
                arrays[top] = tensor.pinned() if isinstance(tensor, OpenArray) else tensor
            elif missing := [n for n in self._from_sizes[top].reads if n not in arrays]:
                pending += missing
            else:
                arrays |= self._fold_with(self._from_sizes[top], arrays)
        return arrays[name]

    def _fold_with(self, operation: Operation, known: dict[str, Any]) -> dict[str, Any]:
        return Translator(self._context, known, {}, {})._fold(operation)

    def value_of(self, name: str) -> Value:
        """The graph's value for a known tensor of open sizes, which a kernel writes in each run."""
        if name not in self._values:
            tensor: OpenArray = self.known[name]
            numbers = self.scope.add(Numbers(tuple(tensor.elements.flat)))
            self._values[name] = self.scope.reshape(
                self.scope.cast(numbers, tensor.dtype), tensor.shape
            )
        return self._values[name]

    def _choose_branch(self, operation: Operation) -> None:
        name = operation.inputs[0]
        is_known = name in self.known or name in self._from_sizes
        if not is_known and name not in self._given:
            raise _Deferred
        condition = self._pinned(name) if is_known else None
        if not isinstance(condition, np.ndarray) or condition.size != 1:
            raise ModelError(f"{operation}: its condition {name!r} must be one element")
        self.translate(operation.branches[bool(condition.item())])

    def _is_foldable(self, operation: Operation) -> bool:
        is_known = all(map(self.known.__contains__, operation.reads))
        return is_known and self._may_fold(operation)

    def _may_fold(self, operation: Operation) -> bool:
        """Quantized weights stay bytes, for the integer kernels. The graph folds any others."""
        if operation.type == "DequantizeLinear" and operation not in self._context.unsupported:
            codes = self.known.get(operation.inputs[0])
            return not (isinstance(codes, np.ndarray) and codes.dtype in BYTES and codes.ndim > 1)
        return operation.type not in NEVER_FOLDED

    def _fold(self, operation: Operation) -> dict[str, Any]:
        """Compute on constants by its translation's definition, or else the fallback."""
        if operation not in self._context.unsupported:
            scope = Scope(self._context.dtypes)
            try:
                results = self._apply(operation, scope)
            except Declined:
                pass
            else:
                with blaming(operation):
                    return self._evaluate(scope, results)
        return self._context.runner.run(operation, self.known)

    def _evaluate(self, scope: Scope, results: dict[str, Any]) -> dict[str, Any]:
        values = {name: value for name, value in results.items() if isinstance(value, Value)}
        to_trim = {name: value for name, value in results.items() if isinstance(value, Trimmed)}
        scope.graph.outputs = list(values.values())
        for value in scope.graph.producers():
            guard_size(value.shape)
        with np.errstate(all="ignore"):
            arrays, dtypes = scope.graph.evaluate(), self._context.dtypes
            for name, value in values.items():
                results[name] = derived(np.asarray, arrays[value], dtypes.get(name, value.dtype))
        for name, (padded, axis, length) in to_trim.items():
            results[name] = trimmed(np.asarray(arrays[padded], padded.dtype), axis, arrays[length])
        return results

    def _apply(self, operation: Operation, scope: Scope) -> dict[str, Any]:
        translation = TRANSLATIONS[operation.type]
        scope.operation, scope.name = operation, operation.name
        try:
            if translation.is_variadic and "" in operation.inputs:
                raise ModelError("one of its inputs has no name")
            if (table := self._large_table_of_halves(operation)) is not None:
                return self._gather_halves(operation, table, scope)
            needs = zip(operation.inputs, translation.needs(), strict=False)
            inputs = [self._converted(scope, self._input(name, need), need) for name, need in needs]
            if operation.type in _LIMITED_IN_RANK and len(inputs[0].shape) - 2 > _MOST_SPATIAL_AXES:
                raise Declined(f"no kernel for {len(inputs[0].shape) - 2} spatial axes")
            results = translation(scope, *inputs)
            listed = results if isinstance(results, list) else [results]
            check_shape_limits(listed[0].shape)
        except WeldnnError as error:
            raise ModelError(f"{operation}: {error}") from None
        finally:
            scope.name = ""
        return {name: r for name, r in zip(operation.outputs, listed, strict=False) if name}

    def _large_table_of_halves(self, operation: Operation) -> Array | None:
        table = self.known.get(operation.inputs[0]) if operation.type == "Gather" else None
        if isinstance(table, np.ndarray) and table.dtype in HALVES and table.size >= LARGE_TABLE:
            return table
        return None

    def _gather_halves(self, operation: Operation, table: Array, scope: Scope) -> dict[str, Any]:
        """Widen only what is gathered, so that the table stays in 16 bits."""
        indices = self._input(operation.inputs[1], Need.TYPED)
        bits = TRANSLATIONS["Gather"](scope, constant_value(table.view(UINT16)), indices)
        check_shape_limits(bits.shape)
        return {operation.outputs[0]: scope.apply(f"{table.dtype.name}_from_bits", bits)}

    def _converted(self, scope: Scope, given: Any, need: Need) -> Any:
        """Check an input's type, which may not have been known at load, and cast it if needed."""
        if not isinstance(given, Value):
            return given
        if not need.takes(given.dtype):
            raise Declined(f"no kernel for {given.dtype}")
        return scope.cast(given, FLOAT32) if need is Need.CONVERTED else given

    def _input(self, name: str, need: Need) -> Any:
        """Return an input in the form that a translation needs: a value, an array or a list."""
        if not name:
            return None
        weight = self._context.weights.get(name)
        if (
            weight
            and need is Need.VALUE
            and weight.dtype == FLOAT32
            and self.known.get(name) is self._permanent.get(name)
        ):
            return weight  # the commonest case, on the path of every new size
        wants_elements = need in ELEMENTS
        if isinstance(array := self.known.get(name), OpenArray):
            if need is Need.SIZES:
                return [*map(settled, array.elements.flat)]
            if not wants_elements:
                return array if need is Need.SHAPE else self.value_of(name)
        if wants_elements and (name in self.known or name in self._from_sizes):
            array = self._pinned(name)
        elif name in self.computed:
            if wants_elements:
                raise _Deferred
            return self.computed[name]
        elif wants_elements:
            raise Declined(f"no kernel where {name!r} varies")
        elif name not in self.known:
            array = self._given[name]
        if not isinstance(array, np.ndarray | OpenTensor):
            raise Declined("no kernel for a list, a map or an optional")
        if not need.takes(array.dtype):
            raise Declined(f"no kernel for {array.dtype}")
        if need in ELEMENTS and isinstance(array, np.ndarray):
            return array.ravel().tolist()
        return (
            self._value(name, array) if need in {Need.VALUE, Need.TYPED, Need.CONVERTED} else array
        )

    def _value(self, name: str, array: Any) -> Value:
        check_shape_limits(array.shape)
        dtype = array.dtype if array.dtype in COMPUTED else FLOAT32
        if name not in self.known:
            if name not in self._values:
                self._values[name] = Value(array.shape, dtype, name)
                self.scope.graph.inputs.append(self._values[name])
            return self._values[name]
        values = self._context.weights if self._permanent.get(name) is array else self._values
        if name not in values:
            values[name] = shared_constant(derived(np.asarray, array, dtype), name)
        return values[name]
