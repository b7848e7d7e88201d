"""Cuts a network into the turns that weldnn and Keras take."""

from collections.abc import Iterator, Sequence
from operator import attrgetter, is_
from typing import Any

import keras
from keras import KerasTensor

from weldnn.framework.cutting import Cutter, Kind, NodeFacts, is_worth_a_turn
from weldnn.keras import private
from weldnn.keras.network import Call, Network, is_bare
from weldnn.keras.segment import LayerSegment
from weldnn.keras.translation import try_out
from weldnn.keras.translators.pointwise import RANDOM_LAYERS
from weldnn.keras.translators.translator import as_array

POINTWISE_ALONE = "a plan for pointwise work or copies alone would not pay"
_READ_TRAINING = (keras.layers.BatchNormalization, *RANDOM_LAYERS)


class Piece:
    """Calls that weldnn can run together, and their segment for each value of `training`.

    That value can change within a model, since Keras hands an explicit one on to later layers.
    """

    def __init__(self, calls: list[Call], outputs: list[KerasTensor], has_open_sizes: bool) -> None:
        self.calls, self._outputs, self._has_open_sizes = calls, outputs, has_open_sizes
        self._reads_training = any(isinstance(call.operation, _READ_TRAINING) for call in calls)
        self._segments: dict[bool, LayerSegment | str] = {}

    def segment(self, training: Any) -> LayerSegment | str:
        """The segment that runs the calls, or else why Keras has to run them."""
        if self._reads_training and keras.ops.is_tensor(training):
            return "its training argument is a tensor"
        training = self._reads_training and bool(training)
        if training not in self._segments:
            self._segments[training] = self._make(training)
        return self._segments[training]

    def _make(self, training: bool) -> LayerSegment | str:
        trials: Any = {call: try_out(call, training) for call in self.calls}
        if reasons := [trial for trial in trials.values() if isinstance(trial, str)]:
            return reasons[0]
        if not is_worth_a_turn(t.graph for t, _ in trials.values()):
            return POINTWISE_ALONE
        sizes = self._has_open_sizes
        return LayerSegment(trials, self._outputs, training=training, has_open_sizes=sizes)


class Turns:
    """A network, cut into what Keras runs and what weldnn runs.

    In `order`, a `Piece` is weldnn's, and a `Call` is Keras's, for the reason in `reasons`.
    """

    def __init__(self, network: Network, training: bool) -> None:
        self.network, self.training = network, training
        trials = {call: try_out(call, training) for call in network.calls}
        self.reasons = {call: trial for call, trial in trials.items() if isinstance(trial, str)}
        self.order = [*self._cut()]
        layers = (x for x in network.known_layers if not isinstance(x, RANDOM_LAYERS))
        self._readers = [(x, attrgetter(*private.settings_of(x))) for x in layers]
        self._settings = [*self._read_settings()]
        translators = (trial[0] for trial in trials.values() if not isinstance(trial, str))
        self._constants = [constant for t in translators for constant in t.constants]

    def is_current(self) -> bool:
        """False if a layer has changed since, as by freezing it or replacing its activation."""
        try:
            is_same = all(map(is_, self._read_settings(), self._settings))
        except AttributeError:  # a setting was deleted
            return False
        return is_same and all(as_array(x).tobytes() == data for x, data in self._constants)

    def _read_settings(self) -> Iterator[Any]:
        for layer, read in self._readers:
            yield from read(layer)
        yield from map(is_bare, self.network.called_layers)

    def _cut(self) -> Iterator[Call | Piece]:
        network = self.network
        start = Call(None, (), {}, network.inputs)
        producers = {id(y): call for call in (start, *network.calls) for y in call.outputs}
        facts = {start: NodeFacts[Call](Kind.PASSIVE)}
        for call in network.calls:
            kind = Kind.UNKNOWN if call in self.reasons else Kind.KNOWN
            # These may update variables, draw random numbers, or change `training` for others.
            keeps_order = kind is Kind.UNKNOWN or isinstance(call.operation, _READ_TRAINING)
            sources = [producers[id(x)] for x in call.inputs]
            facts[call] = NodeFacts(kind, sources, True, ["effects"] * keeps_order)
        has_open_sizes = any(None in x.shape[1:] for x in network.inputs)
        # A nested model may have outputs that nothing reads. Its batch norms still have to run.
        unread = {*network.calls} - {call for fact in facts.values() for call in fact.sources}
        for turn in Cutter(facts, unread | {producers[id(y)] for y in network.outputs}).turns():
            if not turn.pieces:
                yield from (call for call in turn.nodes if call is not start)
            for piece in turn.pieces:
                yield Piece(piece.nodes, _outputs_of(piece.outputs), has_open_sizes)


def _outputs_of(calls: Sequence[Call]) -> list[KerasTensor]:
    return [y for call in calls for y in call.outputs]
