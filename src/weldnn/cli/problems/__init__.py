"""Replays the problem strings that `WELDNN_VERBOSE` logs, on seeded data."""

from weldnn.cli.problems.conv import KINDS, ConvReplay
from weldnn.cli.problems.norm import NormReplay

Replay = ConvReplay | NormReplay
"""`prepare(disabled)` returns a call, and `expected()` that call's results in float64."""

_REPLAYS: dict[str, type[Replay]] = {
    **dict.fromkeys(KINDS, ConvReplay),
    **dict.fromkeys(["batch_norm", "batch_norm_backward"], NormReplay),
}


def find_replay(text: str) -> Replay | None:
    """The replay of a problem string or of a whole logged line. None for any other text."""
    words = text.partition("#")[0].strip().removeprefix("weldnn:").split()
    if not words or words[0] not in _REPLAYS:
        return None
    return _REPLAYS[words[0]](" ".join(words))
