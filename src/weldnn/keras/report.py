"""What an accelerated model runs on weldnn, and what it leaves to Keras."""

from collections import defaultdict
from typing import Any, NamedTuple

import keras

from weldnn.core.errors import ArgumentError, printable
from weldnn.keras import private
from weldnn.keras.accelerator import accelerator_of
from weldnn.keras.network import Call, Network
from weldnn.keras.translation import LACKING
from weldnn.keras.translators import TRANSLATORS
from weldnn.keras.turns import Turns

_NAMES_SHOWN = 3


class Fallback(NamedTuple):
    """A layer or an operation that Keras runs."""

    name: str
    kind: str
    reason: str


class Explanation:
    """`str` gives the plans, and then the fallbacks with their reasons."""

    def __init__(self, model: Any, training: bool) -> None:
        self.plans: list[list[str]] = []
        """The names of the layers in each plan."""
        self.fallbacks: list[Fallback] = []
        self._training = training
        self._add_layer(model, LACKING)

    def __str__(self) -> str:
        groups = defaultdict(list)
        for name, kind, reason in self.fallbacks:
            groups[kind, reason].append(name)
        plans = [f"  {len(names)} in one plan: {_listed(names)}" for names in self.plans]
        left = [f"  {len(x)} × {kind} ({_listed(x)}): {why}" for (kind, why), x in groups.items()]
        lines = ["On weldnn:", *(plans or ["  nothing"]), "In Keras:", *(left or ["  nothing"])]
        return "\n".join(map(printable, lines))

    def _add_layer(self, layer: Any, reason: str) -> None:
        """One that Keras calls. Its `call` may still run on weldnn, whole or in part."""
        accelerator, name = accelerator_of(layer), getattr(layer, "name", "")
        for refusal in accelerator.refusals if accelerator else ():
            self.fallbacks.append(Fallback(name, type(layer).__name__, refusal))
        if isinstance(layer, keras.Layer) and private.graph_model(layer):
            self._add_turns(Turns(Network.of_model(layer), self._training))
        elif accelerator and (network := accelerator.latest_network):
            self._add_turns(Turns(network, self._training))
        else:
            is_waiting = type(layer) in TRANSLATORS and reason == LACKING
            reason = "it has not been called yet, or only on a list" if is_waiting else reason
            self.fallbacks.append(Fallback(name, type(layer).__name__, reason))
            for sublayer in private.sublayers(layer):
                self._add_layer(sublayer, LACKING)

    def _add_turns(self, turns: Turns) -> None:
        for turn in turns.order:
            if isinstance(turn, Call):
                self._add_layer(turn.operation, turns.reasons[turn])
            elif isinstance(reason := turn.segment(self._training), str):
                kinds = ((call.name, type(call.operation).__name__) for call in turn.calls)
                self.fallbacks += (Fallback(name, kind, reason) for name, kind in kinds)
            else:
                self.plans.append([call.name for call in turn.calls])


def explain(model: Any, *, training: bool = False) -> Explanation:
    """What an accelerated model runs where. Some reasons show only once it has been called."""
    if not isinstance(model, keras.Layer) or not accelerator_of(model):
        raise ArgumentError("model must have been given to weldnn.keras.accelerate")
    return Explanation(model, training)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN))
