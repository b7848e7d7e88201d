"""weldnn and its peers behind one interface, each set up for its best latency."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from weldnn.cli.race import Call, Entrant
from weldnn.core.dtype import BFLOAT16
from weldnn.onnx import load
from weldnn.runtime.pool import set_num_threads

Feeds = Mapping[str, NDArray[Any]]
Engine = Callable[[Feeds], list[NDArray[Any]]]

PEERS = ("onnxruntime", "openvino")
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
# PyTorch is much faster once glibc stops handing freed pages back to the system.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(64 << 30)}

LAYER_TOLERANCE = 2e-5
NETWORK_TOLERANCE = 1e-4
BFLOAT16_TOLERANCE = 5e-2
FLOAT16_TOLERANCE = BFLOAT16_TOLERANCE / 8  # it has three more bits


def _weldnn(
    path: Path, threads: int, disable: Sequence[str] = (), precision: str = "float32"
) -> Engine:
    set_num_threads(threads)
    return partial(load(path, disable=disable, precision=precision).run, None)


def _onnxruntime(path: Path, threads: int, precision: str = "float32") -> Engine:
    """`precision` is unused, since ONNX Runtime has no such setting."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised too, and its log would not escape names
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def openvino_settings(threads: int, precision: str = "float32") -> dict[str, object]:
    """The settings for latency. Without the precision hint, OpenVINO would choose bfloat16."""
    hint = {"INFERENCE_PRECISION_HINT": "f32"} if precision == "float32" else {}
    return {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, **hint}


def _openvino(path: Path, threads: int, precision: str = "float32") -> Engine:
    import openvino

    settings = openvino_settings(threads, precision)
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request, bf16 = compiled.create_infer_request(), openvino.Type.bf16

    def infer(feeds: Feeds) -> list[NDArray[Any]]:
        return list(request.infer(feeds, share_inputs=True, share_outputs=True).values())

    def infer_with_bfloat16(feeds: Feeds) -> list[NDArray[Any]]:
        """OpenVINO passes the bits of bfloat16 in arrays of float16."""
        bits = {n: x.view(np.float16) if x.dtype == BFLOAT16 else x for n, x in feeds.items()}
        results = zip(infer(bits), compiled.outputs, strict=True)
        return [y.view(BFLOAT16) if port.element_type == bf16 else y for y, port in results]

    has_bfloat16 = any(port.element_type == bf16 for port in (*compiled.inputs, *compiled.outputs))
    return infer_with_bfloat16 if has_bfloat16 else infer


LOADERS: dict[str, Callable[..., Engine]] = {
    "weldnn": _weldnn,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def installed_peers(among: Sequence[str] = PEERS) -> list[str]:
    return [peer for peer in among if find_spec("torch" if peer == "pytorch" else peer)]


def model_entrant(
    engine: str, path: Path, feeds: Feeds | None, threads: int, name: str = "", **settings: object
) -> Entrant:
    """An entrant that runs an ONNX file on `feeds`. Without them, its call takes the feeds."""
    loader = partial(LOADERS[engine], path, threads, **settings)
    prepare = loader if feeds is None else partial(_prepare, loader, feeds)
    return Entrant(name or engine, prepare, NO_TELEMETRY)


def _prepare(load_engine: Callable[[], Engine], feeds: Feeds) -> Call:
    return partial(load_engine(), dict(feeds))


def relative_error(found: ArrayLike, expected: ArrayLike) -> float:
    """The largest error as a share of the largest finite expected value.

    It is infinite if the shapes differ, or if NaN and infinities are not in the same places.
    """
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if (
        found.shape != expected.shape
        or not np.isfinite(found[finite]).all()
        or not np.array_equal(found[~finite], expected[~finite], equal_nan=True)
    ):
        return float("inf")
    error = np.abs(found[finite] - expected[finite]).max(initial=0)
    return float(error / (np.abs(expected[finite]).max(initial=0) or 1))
