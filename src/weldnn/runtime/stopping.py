"""Lets another thread stop a run, at the points where the run returns to Python anyway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

stop_request: ContextVar[Callable[[], bool] | None] = ContextVar("stop_request", default=None)
"""Tells whether the run of this context is to stop. It is None for a run that cannot be stopped."""


class Stopped(BaseException):
    """Like `KeyboardInterrupt`, it is no `Exception`, so nothing takes it for a model's fault."""


@contextmanager
def stoppable(is_requested: Callable[[], bool]) -> Iterator[None]:
    """Runs in this context raise `Stopped` once `is_requested` returns true."""
    token = stop_request.set(is_requested)
    try:
        yield
    finally:
        stop_request.reset(token)


def stop_if_requested() -> None:
    if (is_requested := stop_request.get()) and is_requested():
        raise Stopped
