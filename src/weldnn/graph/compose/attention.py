"""Attention and its masks."""

import math

from weldnn.core.dtype import BOOL, FLOAT32
from weldnn.core.expression import Expression, Operand, add, applied
from weldnn.graph.compose.basics import Basics
from weldnn.graph.ir import Value
from weldnn.graph.ops.sequence.attention import SCORES, Attention


class AttentionLayers(Basics):
    def attention(
        self,
        queries: Value,
        keys: Value,
        values: Value,
        mask: Value | None = None,
        scale: float | None = None,
        is_causal: bool = False,
    ) -> Value:
        """Scaled dot-product attention on (batch, heads, tokens, depth). It has a gradient."""
        masked = ScoreMask(starts_with_scores=True)
        if mask:
            masked.add(self.additive_mask(mask))
        if is_causal:
            masked.forbid("less", self.token_places(queries, 1), self.token_places(keys))
        scale = queries.shape[-1] ** -0.5 if scale is None else scale
        op = Attention(scale, masked.formula, keeps_totals=True)
        return self.add(op, queries, self.swap_axes(keys), values, *masked.operands)

    def additive_mask(self, mask: Value) -> Value:
        """The mask as floats to add to the scores. True becomes 0, and false -inf."""
        if mask.dtype == BOOL:
            mask = self.formula(applied("where", Operand(0), 0.0, -math.inf), mask)
        return self.cast(mask, FLOAT32)

    def token_places(self, heads: Value, later_axes: int = 0) -> Value:
        """The index of each token of (batch, heads, tokens, depth), as float32."""
        return self.cast(self.positions(heads.shape[2], later_axes), FLOAT32)


class ScoreMask:
    """A formula of small tensors that masks scores, so that no mask of their size is stored.

    It gives what to add to the scores. If it `starts_with_scores`, it takes them as its first
    operand, before `operands`, and gives them masked.
    """

    def __init__(self, *, starts_with_scores: bool = False) -> None:
        self.formula: Expression = SCORES if starts_with_scores else 0.0
        self.operands: list[Value] = []
        self._first = int(starts_with_scores)

    @property
    def added_to_scores(self) -> Expression:
        """The formula plus the scores, which it takes after `operands`."""
        return add(Operand(len(self.operands)), self.formula)

    def add(self, bias: Value) -> None:
        term = self._operand(bias)
        self.formula = term if self.formula == 0 else add(self.formula, term)

    def forbid(self, comparison: str, a: Value, b: Value) -> None:
        """Mask the scores where this comparison of `a` and `b` holds."""
        is_forbidden = applied(comparison, self._operand(a), self._operand(b))
        self.formula = applied("where", is_forbidden, -math.inf, self.formula)

    def _operand(self, value: Value) -> Operand:
        self.operands.append(value)
        return Operand(self._first + len(self.operands) - 1)
