"""Speed-up from one thread to all: share is weldnn's over that of the peer fastest on all."""

from collections.abc import Iterator

from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import export
from benchmarks.networks import HEADLINE
from weldnn.cli.engines import PEERS, model_entrant
from weldnn.cli.table import Row


def run(options: Options) -> Iterator[Row]:
    engines, many = options.onnx_engines, options.threads
    for name in options.networks or HEADLINE:
        case = export(name, options.batch or 1)
        finishes = options.race(
            [
                model_entrant(engine, case.path, {"x": case.x}, threads, f"{engine} on {threads}")
                for engine in engines
                for threads in {1, many}
            ]
        )
        for entrant, finish in finishes.items():
            checked_error(f"{name}, {entrant}", *finish.output, case.expected)
        seconds = {engine: finishes[f"{engine} on {many}"].seconds for engine in engines}
        gains = {e: finishes[f"{e} on 1"].seconds / seconds[e] for e in engines}
        row = {"network": name} | {f"{engine} speed-up": gain for engine, gain in gains.items()}
        peer = min(seconds.keys() & PEERS, key=seconds.get, default=None)
        if peer and "weldnn" in gains:
            row["share"] = gains["weldnn"] / gains[peer]
        yield row
