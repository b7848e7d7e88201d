"""Keras's own training step: speed is the back end's best time over the accelerated model's."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import click

from benchmarks.harness import (
    NETWORK_TOLERANCE,
    TUNED_MALLOC,
    Entrant,
    Finish,
    Options,
    checked_error,
    keras_models,
)
from benchmarks.harness.keras_models import CIFAR
from benchmarks.harness.memory import megabytes
from weldnn.cli.race import StartError, own_process
from weldnn.cli.table import Row

HEADLINE = CIFAR, "ResNet50", "MobileNetV2"
OTHERS = "EfficientNetB0", "Xception", "DenseNet121", "VGG16"
TRAINING_SIDE, PREDICTION_SIDE = 128, 224
# A first loss has passed through batch statistics, which magnify rounding errors.
LOSS_TOLERANCE = 1e-3
SETTINGS = {
    "tensorflow": {
        "oneDNN": (False, {"TF_ENABLE_ONEDNN_OPTS": "1"}),
        "Eigen": (False, {"TF_ENABLE_ONEDNN_OPTS": "0"}),
        "XLA": (True, {}),
    },
    "jax": {"XLA": (True, {})},
    "torch": {"eager": (False, {}), "Inductor": (True, {})},
}
"""For each back end, the ways to run a plain model: `jit_compile`, and the environment."""


def run(options: Options) -> Iterator[Row]:
    for backend in _backends(options):
        for name in options.networks or (*HEADLINE, *OTHERS):
            finishes = _race(options, _entrants(options, backend, _training(options, name)))
            yield _row(backend, name, finishes, LOSS_TOLERANCE)


def keras_prediction(options: Options) -> Iterator[Row]:
    """`predict_on_batch` of one image: speed is the back end's best time over weldnn's."""
    for backend in _backends(options):
        for name in options.networks or (*HEADLINE[1:], *OTHERS):
            prepare = partial(keras_models.prediction, name, PREDICTION_SIDE)
            entrants = _entrants(options, backend, prepare)
            if backend == "tensorflow":
                entrants.append(_entrant(backend, prepare, "LiteRT"))
            finishes = _race(options, entrants)
            lite = finishes.pop("LiteRT", None)
            row = _row(backend, name, finishes, 2 * NETWORK_TOLERANCE)
            yield {**row, "LiteRT ms": lite and lite.seconds * 1e3}


def keras_first_step(options: Options) -> Iterator[Row]:
    """The first step with an empty cache, over XLA's, and peak memory, over the plain model's."""
    for backend in _backends(options):
        for name in options.networks or HEADLINE:
            prepare = _training(options, name)
            ours, ours_peak = _start(options, _entrant(backend, prepare, "weldnn"))
            plain, peak = _start(options, _entrant(backend, prepare, "plain"))
            row = {"back end": backend, "network": name, "weldnn s": ours, "plain s": plain}
            xla = plain if backend == "jax" else None
            if backend == "tensorflow":
                xla, _ = _start(options, _entrant(backend, prepare, "XLA", True))
            memory = {"weldnn MB": ours_peak, "plain MB": peak, "memory": ours_peak / peak}
            yield row | {"XLA s": xla, "time": xla and ours / xla} | memory


def _backends(options: Options) -> list[str]:
    """`--engines` may name back ends, and some of their settings."""
    return [backend for backend in SETTINGS if backend in options.engines] or [*SETTINGS]


def _training(options: Options, name: str) -> Callable[..., Any]:
    batch = options.batch or (64 if name == CIFAR else 16)
    return partial(keras_models.training_step, name, batch, TRAINING_SIDE)


def _entrants(options: Options, backend: str, prepare: Callable[..., Any]) -> list[Entrant]:
    """Only the plain model gets an allocator that keeps its pages."""
    settings = SETTINGS[backend]
    chosen = [name for name in settings if name in options.engines] or settings
    plain = (
        _entrant(backend, prepare, name, jit, **environment, **TUNED_MALLOC)
        for name, (jit, environment) in settings.items()
        if name in chosen
    )
    return [_entrant(backend, prepare, "weldnn"), *plain]


def _entrant(
    backend: str, prepare: Callable[..., Any], name: str, jit: Any = "auto", **environment: str
) -> Entrant:
    environment |= {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    return Entrant(name, partial(prepare, name, jit), environment)


def _race(options: Options, entrants: list[Entrant]) -> dict[str, Finish]:
    """Inductor sits out where it fails, as it does on some plain models of Keras."""
    try:
        return options.race(entrants)
    except StartError as error:
        if error.entrant != "Inductor" or len(entrants) == 2:
            raise
        click.echo(error, err=True)
        return options.race([entrant for entrant in entrants if entrant.name != error.entrant])


def _row(backend: str, name: str, finishes: Mapping[str, Finish], tolerance: float) -> Row:
    ours = finishes["weldnn"]
    best = min((x for x in finishes if x != "weldnn"), key=lambda x: finishes[x].seconds)
    checked_error(f"{name} on {backend}", ours.output, finishes[best].output, tolerance)
    return {
        "back end": backend,
        "network": name,
        "weldnn ms": ours.seconds * 1e3,
        "plain ms": finishes[best].seconds * 1e3,
        "best with": best,
        "speed": finishes[best].seconds / ours.seconds,
    }


def _start(options: Options, entrant: Entrant) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = {**options.environment, **entrant.environment, "WELDNN_CACHE_DIR": folder}
        with own_process(environment) as process:
            return process.submit(_first_steps, entrant.prepare).result()


def _first_steps(prepare: Callable[[], Any]) -> tuple[float, float]:
    """The first one's seconds, and the process's peak memory after three."""
    step, start = prepare(), time.perf_counter()
    step()
    seconds = time.perf_counter() - start
    step(), step()
    return seconds, megabytes("VmHWM")
