"""`net_open` and `net_close`."""

from weldnn.core.target import Target
from weldnn.exporter.interface import Errno
from weldnn.exporter.native.common import (
    MAP_FAILED,
    PRIVATE,
    READ,
    WRITE,
    FailIf,
    c_int,
    enter,
    errno,
    fallible,
    new_call,
    prefer_huge_pages,
    rows_of,
)
from weldnn.exporter.native.compact import expand
from weldnn.exporter.native.layout import MODEL, Contents
from weldnn.exporter.native.machine import require_features, thread_count
from weldnn.exporter.native.team import end_team, start_team
from weldnn.exporter.native.workspace import free_workspaces
from weldnn.jit import I32, I64, U8, Kernel, Value, View, minimum, select
from weldnn.jit.system import call_c, in_block
from weldnn.runtime.pool import MAX_THREADS
from weldnn.runtime.words import CALL

_OPEN_FLAGS = 0o2004000  # O_RDONLY, O_CLOEXEC and, lest a pipe make it wait, O_NONBLOCK
_SEEK_END = 2


def open_model(
    k: Kernel, path: Value, threads: Value, *, contents: Contents, target: Target
) -> Value:
    error, address, threads = k.var(0), k.var(0), c_int(threads)
    with fallible(k, error) as fail_if:
        fail_if(path.equals(0) | (threads < 0), Errno.EINVAL)
        require_features(k, target, fail_if)
        address.value = call_c(I64, "calloc", contents.first_plan + contents.plan_words, 8)
        fail_if(address.value.equals(0), _last_error())
        model = View.at(address.value, I64)
        _map_weights(k, contents, model, path, fail_if)
        model[MODEL.threads].store(thread_count(k, minimum(threads, MAX_THREADS)))
        with k.when(model[MODEL.threads].scalar() > 1):
            start_team(k, contents, model)
        _check_weights(k, contents, model, fail_if)
        _start_counters(contents, model[MODEL.weights].scalar(), fail_if)
        _fill_addresses(k, contents, model)
        compact = View.at(in_block(contents.compact_plans.start).address, U8)
        expand(k, compact, len(contents.compact_plans), model[contents.first_plan :])
    with k.when(error.value.differs(0)):
        close_model(k, address.value, contents=contents)
        errno().store(error.value.to(I32))
    return select(error.value.equals(0), address.value, 0)


def close_model(k: Kernel, address: Value, *, contents: Contents) -> None:
    model = View.at(address, I64)
    with k.when(address.differs(0)):
        end_team(k, contents, model)
        free_workspaces(k, model)
        with k.when(model[MODEL.weights].scalar().differs(0)):
            call_c(I32, "munmap", model[MODEL.weights].scalar(), contents.weights_bytes)
        call_c(I32, "free", model)


def _last_error() -> Value:
    return errno().scalar().to(I64)


def _map_weights(k: Kernel, contents: Contents, model: View, path: Value, fail_if: FailIf) -> None:
    file, nbytes = call_c(I32, "open", path, _OPEN_FLAGS), contents.weights_bytes
    fail_if(file < 0, _last_error())
    weights, error = k.var(MAP_FAILED), k.var(Errno.EBADMSG)
    with k.when(call_c(I64, "lseek", file, 0, _SEEK_END).equals(nbytes)):
        weights.value = call_c(I64, "mmap", 0, nbytes, READ, PRIVATE, file, 0)
        error.value = _last_error()
    call_c(I32, "close", file)
    fail_if(weights.value.equals(MAP_FAILED), error.value)
    prefer_huge_pages(weights.value, nbytes)
    model[MODEL.weights].store(weights.value)


def _check_weights(k: Kernel, contents: Contents, model: View, fail_if: FailIf) -> None:
    """Read the whole file, on all the threads. That also maps its pages for the first run."""
    check, tables = contents.check, k.local(2, element=I64)
    digests = call_c(I64, "calloc", check.digests.rows, 8)
    fail_if(digests.equals(0), _last_error())
    tables[0].store(in_block(check.kernel).address)
    tables[1].store(in_block(check.keys).address)
    words, team = in_block(check.words), model[MODEL.team].scalar()
    call = new_call(k, slots=2, words=words, code=tables[0], constants=tables[1], team=team)
    call[len(CALL)].store(model[MODEL.weights].scalar())
    call[len(CALL) + 1].store(digests)
    enter(k, contents, call)
    difference = call_c(I32, "memcmp", digests, rows_of(check.digests), 8 * check.digests.rows)
    call_c(I32, "free", digests)
    fail_if(difference.differs(0), Errno.EBADMSG)


def _start_counters(contents: Contents, weights: Value, fail_if: FailIf) -> None:
    """Random generators count their runs in this model's own copy of the file's first page."""
    if contents.counters:
        refusal = call_c(I32, "mprotect", weights, contents.counters.stop, READ | WRITE)
        fail_if(refusal.differs(0), _last_error())
    if unseeded := contents.unseeded:
        drawn = call_c(I64, "getrandom", weights + unseeded.start, len(unseeded), 0)
        fail_if(drawn < 0, _last_error())


def _fill_addresses(k: Kernel, contents: Contents, model: View) -> None:
    addresses = model[MODEL.addresses :]
    bases = in_block(0).address, model[MODEL.weights].scalar()
    for table, base in zip((contents.code, contents.buffers), bases, strict=True):
        for row in k.loop(table.rows):
            addresses[row].store(base + rows_of(table)[row].scalar())
        addresses = addresses[table.rows :]
