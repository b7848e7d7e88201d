"""Requests, threads and children, for the scenarios of a server."""

import multiprocessing
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
from onnx.reference import ReferenceEvaluator

import weldnn
from tests.small_classifier import classifier
from tests.support import assert_close, signed
from weldnn.jit import compiler

PATIENCE = 120  # seconds; only a hang comes near it, even under emulation


def image(side):
    return signed(np.random.default_rng(side), 1, 3, side, side + 1)


def serve(model, side=24):
    """One request, checked against ONNX's own definitions."""
    features = model(image(side))[0]
    (expected,) = ReferenceEvaluator(classifier()).run(["features"], {"image": image(side)})
    assert_close(features, expected, 1e-4)
    return features


def compile_something_new(model, side):
    before = compiler._loaded.misses
    serve(model, side)
    x, weight = np.ones((1, 5, 9, 40)), np.ones((7, 5, 2, 3))
    assert (weldnn.conv(x, weight, stride=(1, 3), activation="relu6") == 6).all()
    assert compiler._loaded.misses > before


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def start_workers(model):
    """Returns the ids of the threads that a first run starts."""

    def run():  # the main thread would start others, to compile on
        before = thread_ids()
        with mock.patch.object(compiler, "COMPILER_SLOTS", 1):  # so would any thread, but for this
            model(image(24))
        return thread_ids() - before

    return on_another_thread(run)


def in_forked_child(function, *arguments):
    child = multiprocessing.get_context("fork").Process(
        target=function, args=arguments, daemon=True
    )
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about threads
        child.start()
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def meanwhile(work):
    """Another thread calls `work(0)`, `work(1)` and so on."""
    stop = threading.Event()

    def repeat():
        for turn in count():
            work(turn)
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeating.result()


def new_kernel(turn):
    weldnn.conv(np.ones((1, 8 + turn, 3, 3)), np.ones((8 + turn, 8 + turn, 1, 1)))


def on_another_thread(function, *arguments):
    """This hangs if the main thread has kept a lock."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(function, *arguments).result()
