"""weldnn and PyTorch taking turns in one module: `cost` is its time over the sum of its halves."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import TUNED_MALLOC, Entrant, Options, checked_error, pytorch
from weldnn.cli.table import Row

LAYERS, CHANNELS, SIDE = 12, 64, 56
RUNS = {
    "both": ("weldnn", "conv mish"),
    "convolutions": ("weldnn", "conv"),
    "Mish": ("eager", "mish"),
    "both, eager": ("eager", "conv mish"),
}


def run(options: Options) -> Iterator[Row]:
    batch = options.batch or 1
    finishes = options.race(
        [
            Entrant(name, partial(_forward, engine, kinds, batch), TUNED_MALLOC)
            for name, (engine, kinds) in RUNS.items()
        ]
    )
    checked_error("both", finishes["both"].output, finishes["both, eager"].output)
    cells = {f"{name} ms": finish.seconds * 1e3 for name, finish in finishes.items()}
    yield {**cells, "cost": cells["both ms"] / (cells["convolutions ms"] + cells["Mish ms"])}


def _forward(engine: str, kinds: str, batch: int) -> pytorch.Call:
    import torch

    import weldnn.torch  # noqa: F401

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    module = torch.nn.Sequential()
    for _ in range(LAYERS):
        module.extend([torch.nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1)] * ("conv" in kinds))
        module.extend([torch.nn.Mish()] * ("mish" in kinds))  # which weldnn lacks
    module.to(memory_format=torch.channels_last)
    x = torch.randn(batch, SIDE, SIDE, CHANNELS).permute(0, 3, 1, 2)
    call = module if engine == "eager" else torch.compile(module, backend=engine)
    return lambda: call(x).numpy()
