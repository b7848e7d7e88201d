"""Runs code that must not be interrupted by a signal.

A signal's handler runs in the main thread, between any two lines of Python. What it raises is lost
inside a finalizer, and inside an `__enter__` it leaves a lock held. llvmlite has both.
"""

import _thread
import queue
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uninterruptible(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a function so that it never runs on the main thread, where signal handlers run.

    The main thread starts another thread and waits. An interrupt ends only that wait.
    """

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
            return function(*arguments, **keywords)
        results: list[_Result] = []
        errors: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                results.append(function(*arguments, **keywords))
                errors.put(None)
            except BaseException as error:  # noqa: BLE001 - the caller raises it
                errors.put(error)

        try:
            _thread.start_new_thread(work, ())  # `threading.Thread` is not interrupt-safe
        except RuntimeError as refusal:  # the system refuses more threads, or Python is exiting
            if refusal.__traceback__ and refusal.__traceback__.tb_next:
                raise  # it came from a signal's handler
            return function(*arguments, **keywords)
        if (error := errors.get()) is not None:
            raise error
        return results.pop()

    return call
