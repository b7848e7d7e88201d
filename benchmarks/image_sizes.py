"""One model on 2,000 image sizes: cost is the first run at a size over a later one."""

import itertools
import statistics
from collections.abc import Iterator

import numpy as np

import weldnn
from benchmarks.harness import Options, checked_error
from benchmarks.harness.exports import Export, export
from benchmarks.harness.memory import megabytes
from weldnn.cli.race import median_seconds, own_process
from weldnn.cli.table import Row

SIDES = range(96, 257)
REPORT_AFTER = (0, 20, 100, 250, 500, 1000, 1500, 2000)
TIMED_SIZES = 20  # for each row


def run(options: Options) -> Iterator[Row]:
    case = export("resnet18", any_size=True)
    with own_process(options.environment) as process:
        yield from process.submit(_sweep, case).result()


def _sweep(case: Export) -> list[Row]:
    model, rows = weldnn.load(case.path), []
    sizes = np.random.default_rng(0).permutation(list(itertools.product(SIDES, SIDES)))
    for start, stop in itertools.pairwise(REPORT_AFTER):
        costs = []
        for height, width in sizes[start:stop]:
            x = np.resize(case.x, (1, 3, height, width))
            first = median_seconds(lambda x=x: model(x), 0)
            if len(costs) < TIMED_SIZES:
                costs.append(first / median_seconds(lambda x=x: model(x), 0))
        checked_error("weldnn", model(case.x), case.expected)
        rows.append(
            {
                "sizes": f"{start + 1} to {stop}",
                "median cost": statistics.median(costs),
                "worst cost": max(costs),
                "resident MB": megabytes("VmRSS"),
            }
        )
    return rows
