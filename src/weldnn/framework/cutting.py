"""Cuts a framework's graph into turns, which the framework and weldnn take alternately.

Each node runs in the earliest turn that its inputs allow, but a whole branch of weldnn's nodes
waits for the turn that first reads it. So a side input that needs the framework, such as a
diffusion model's time embedding, does not cut the main branch in two. Views belong to no turn: each
side makes those that it reads, so a view that the caller gets is a true view.

To a framework's autograd a segment is one node, which runs once and has no inside. So in training,
weldnn's turn is cut into segments whose nodes all take their gradients from the same results. Then
a gradient reaches all of a segment's nodes or none, and no result is used within its own segment.

A node is any hashable object. The front end describes each with a `NodeFacts`.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

from weldnn.graph.ir import Graph
from weldnn.graph.ops.elementwise import Elementwise
from weldnn.graph.ops.movement import Concat, Expand, Pad, Reshape, Slice, Transpose

N = TypeVar("N", bound=Hashable)
MOVEMENTS = Concat | Expand | Pad | Reshape | Slice | Transpose


class Kind(Enum):
    KNOWN = auto()
    """An operator that weldnn can run."""
    UNKNOWN = auto()
    """An operator that the framework must run."""
    VIEW = auto()
    """A known operator that costs nothing, and so can be repeated wherever it is read."""
    PASSIVE = auto()
    """An input, a constant, or one of an operator's several results. It stays with its source."""


class NodeFacts(NamedTuple, Generic[N]):
    kind: Kind
    sources: Sequence[N] = ()
    needs_gradient: bool = False
    sequences: Collection[str] = ()
    """Nodes that name the same sequence keep their order, as draws of random numbers must."""


class Piece(NamedTuple, Generic[N]):
    """The nodes of one segment, without their views."""

    nodes: list[N]
    outputs: list[N]
    """Those that are read outside the piece, directly or through views."""
    passed_on: set[N]
    """The outputs that only other pieces of the same turn read, so that any layout will do."""


class Turn(NamedTuple, Generic[N]):
    nodes: list[N]
    pieces: list[Piece[N]]
    """The same nodes in segments, if the turn is weldnn's. The framework's turns have none."""


class Cutter(Generic[N]):
    """`facts` lists the nodes in an order that can be run. `results` go back to the caller."""

    def __init__(self, facts: Mapping[N, NodeFacts[N]], results: Iterable[N]) -> None:
        self._facts, self._results = facts, set(results)
        self._readers: dict[N, list[N]] = {node: [] for node in facts}
        for node, fact in facts.items():
            for source in fact.sources:
                self._readers[source].append(node)

    @property
    def repeatable_views(self) -> set[N]:
        """The views that a segment makes for itself. It takes any other as an input.

        Gradients must pass through the very view that the caller holds, so that is not among them.
        """
        views = {node for node, fact in self._facts.items() if fact.kind is Kind.VIEW}
        return views - {node for node in self._results if self._facts[node].needs_gradient}

    def turns(self) -> list[Turn[N]]:
        """All nodes but the views, in an order that can be run."""
        turns = []
        for number, by_piece in sorted(self._nodes_by_place().items()):
            groups = [by_piece[i] for i in sorted(by_piece)]
            nodes = [*chain.from_iterable(groups)]
            turns.append(Turn(nodes, self._pieces(groups, set(nodes)) if number % 2 else []))
        return turns

    def _nodes_by_place(self) -> dict[int, dict[int, list[N]]]:
        """By turn and then by piece. The framework has the even turns, each of one piece."""
        origins = self._gradient_origins()
        earliest = {node: turn for node, (turn, _) in self._places(origins, {}).items()}
        nodes: dict[int, dict[int, list[N]]] = defaultdict(lambda: defaultdict(list))
        for node, (turn, piece) in self._places(origins, self._postponed(earliest)).items():
            if self._facts[node].kind is not Kind.VIEW:
                nodes[turn][piece].append(node)
        return nodes

    def _places(
        self, origins: Mapping[N, frozenset[N]], least_turns: Mapping[N, int]
    ) -> dict[N, tuple[int, int]]:
        """The earliest turn and piece of each node."""
        places: dict[N, tuple[int, int]] = {}
        origins_at: dict[tuple[int, int], frozenset[N]] = {}
        latest: dict[str, tuple[int, int]] = {}
        for node, (kind, sources, _, sequences) in self._facts.items():
            earlier = [places[x] for x in sources] + [latest[s] for s in sequences if s in latest]
            turn, piece = max([(least_turns.get(node, 0), 0), *earlier])
            if kind is Kind.UNKNOWN:
                turn, piece = turn + turn % 2, 0
            elif kind is Kind.KNOWN:
                turn |= 1
                own = origins.get(node)
                while own is not None and origins_at.setdefault((turn, piece), own) != own:
                    piece += 1
            places[node] = turn, piece
            latest |= dict.fromkeys(sequences, places[node])
        return places

    def _postponed(self, earliest: Mapping[N, int]) -> dict[N, int]:
        """The turns, once each branch has moved to weldnn's last turn before it is read."""
        turns, seen = dict(earliest), set[N]()
        for first in sorted(earliest, key=earliest.__getitem__, reverse=True):
            if first in seen or earliest[first] % 2 == 0:
                continue
            seen |= (branch := self._branch(first, earliest))
            readers = {reader for node in branch for reader in self._readers[node]} - branch
            if readers and not any(self._facts[node].sequences for node in branch):
                turns |= dict.fromkeys(branch, (min(turns[x] for x in readers) - 1) | 1)
        return turns

    def _branch(self, first: N, turns: Mapping[N, int]) -> set[N]:
        """The nodes that are connected to this one within its turn."""
        branch, pending = {first}, [first]
        for node in pending:
            neighbours = {*self._facts[node].sources, *self._readers[node]} - branch
            pending += (own := [x for x in neighbours if turns[x] == turns[first]])
            branch.update(own)
        return branch

    def _gradient_origins(self) -> dict[N, frozenset[N]]:
        """For each node that needs a gradient, the results from which one can flow back to it."""
        origins: dict[N, frozenset[N]] = {}
        for node in reversed([*self._facts]):
            if self._facts[node].needs_gradient:
                own = frozenset(self._results & {node})
                origins[node] = own.union(*(origins.get(x, ()) for x in self._readers[node]))
        return origins

    def _pieces(self, groups: Iterable[list[N]], turn: set[N]) -> list[Piece[N]]:
        pieces = []
        for nodes in groups:
            inside = set(nodes)
            outputs = [node for node in nodes if self._is_read_outside(node, inside)]
            passed_on = {node for node in outputs if not self._is_read_outside(node, turn)}
            pieces.append(Piece(nodes, outputs, passed_on))
        return pieces

    def _is_read_outside(self, node: N, inside: set[N]) -> bool:
        aliases = [node]
        for alias in aliases:
            for reader in self._readers[alias]:
                if self._facts[reader].kind is Kind.VIEW:
                    aliases.append(reader)
                elif reader not in inside:
                    return True
        return not self._results.isdisjoint(aliases)


def is_worth_a_turn(segments: Iterable[Graph]) -> bool:
    """Pointwise work and copies alone do not pay for the change to weldnn and back."""
    ops = (node.op for graph in segments for node in graph.nodes)
    return any(not isinstance(op, Elementwise | MOVEMENTS) for op in ops)
