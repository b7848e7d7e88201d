"""Whole networks in float32: speed is the fastest peer's time over weldnn's."""

from collections.abc import Iterator

from benchmarks.harness import Options, checked_error, compare
from benchmarks.harness.exports import Export, export
from benchmarks.harness.ncnn_peer import NCNN, ncnn_entrant
from benchmarks.networks import HEADLINE, NETWORKS
from weldnn.cli.engines import BFLOAT16_TOLERANCE, model_entrant
from weldnn.cli.table import Row


def run(options: Options) -> Iterator[Row]:
    for name in options.networks or NETWORKS:
        for images in ("photographs", "noise") if NETWORKS[name].published else ("noise",):
            case = export(name, options.batch or 1, noise=images == "noise")
            yield {"network": name, "images": images, "batch": len(case.x), **_race(case, options)}


def _race(case: Export, options: Options) -> Row:
    entrants = [
        model_entrant(engine, case.path, {"x": case.x}, options.threads)
        for engine in options.onnx_engines
    ]
    # Like ONNX Runtime, ncnn has no switch for its instruction set.
    if NCNN in options.engines and len(case.x) == 1 and not options.avx2:
        entrants.append(ncnn_entrant(case.path, case.x, options.threads))
    finishes = options.race(entrants)
    errors = {
        f"{engine} error": checked_error(
            f"{case.path.stem} on {engine}", *finish.output, case.expected
        )
        for engine, finish in finishes.items()
    }
    return {**compare(finishes), **errors}


def bfloat16(options: Options) -> Iterator[Row]:
    """With bfloat16 permitted: speed is the time of OpenVINO's default over weldnn's."""
    for name in options.networks or HEADLINE:
        case = export(name, options.batch or 1)
        given = case.path, {"x": case.x}, options.threads
        entrants = [model_entrant(e, *given, precision="bfloat16") for e in ("weldnn", "openvino")]
        finishes = options.race([*entrants, model_entrant("weldnn", *given, "float32")])
        plain = finishes.pop("float32").seconds
        errors = {
            f"{engine} error": checked_error(
                f"{name} on {engine}", *finish.output, case.expected, BFLOAT16_TOLERANCE
            )
            for engine, finish in finishes.items()
        }
        gain = plain / finishes["weldnn"].seconds
        yield {"network": name, **compare(finishes), "over float32": gain, **errors}
