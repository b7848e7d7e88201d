"""Replays the problem strings that `WELDNN_VERBOSE` logs, on seeded data."""

from weldnn.cli.problems.conv import KINDS, ConvReplay
from weldnn.cli.problems.norm import NormReplay

Replay = ConvReplay | NormReplay
"""`prepare(disabled)` makes a call, whose results line up with the float64 `expected()`."""

_REPLAYS: dict[str, type[Replay]] = {
    **dict.fromkeys(KINDS, ConvReplay),
    **dict.fromkeys(["batch_norm", "batch_norm_backward"], NormReplay),
}


def find_replay(text: str) -> Replay | None:
    """None unless `text` starts like a problem. A whole line of the log does too."""
    words = text.partition("#")[0].strip().removeprefix("weldnn:").split()
    if not words or words[0] not in _REPLAYS:
        return None
    return _REPLAYS[words[0]](" ".join(words))
