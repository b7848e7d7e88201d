"""Images with holes or missing pixels: cost is the time over that with Winograd disabled."""

from collections.abc import Iterator

import numpy as np

from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import export
from weldnn.cli.engines import model_entrant
from weldnn.cli.table import Row

FAULTS = {"95% zeros": (0.95, 0.0), "1% −1e9": (0.01, -1e9), "5% NaN": (0.05, np.nan)}


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or ["resnet18", "resnet50", "unet"]:
        case, row = export(name, options.batch or 1), {"network": name}
        for fault, (share, value) in FAULTS.items():
            is_missing = np.random.default_rng(0).random(case.x.shape[2:]) < share
            feeds = {"x": np.where(is_missing, np.float32(value), case.x)}
            checked, direct = options.race(
                [
                    model_entrant("weldnn", case.path, feeds, options.threads, label, disable=off)
                    for label, off in [("checked", []), ("direct", ["winograd"])]
                ]
            ).values()
            checked_error(f"{name} with {fault}", *checked.output, *direct.output)
            row[f"cost with {fault}"] = checked.seconds / direct.seconds
        yield row
