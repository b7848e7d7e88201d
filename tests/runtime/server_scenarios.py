"""What a server does to a model. test_server.py runs each scenario in a new process."""

import atexit
import gc
import mmap
import multiprocessing
import os
import pickle
import random
import re
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count, cycle
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import weldnn
from tests.residual_network import residual_network
from tests.runtime.serving import (
    PATIENCE,
    compile_something_new,
    image,
    in_forked_child,
    meanwhile,
    new_kernel,
    on_another_thread,
    serve,
    start_workers,
    thread_ids,
)
from tests.small_classifier import classifier
from weldnn.api.model import plans as model_module
from weldnn.core.system import linux, system
from weldnn.jit import backend, compiler, disk_cache
from weldnn.jit.code import Code
from weldnn.runtime import Program, cache, executor, external, kernel
from weldnn.runtime.pool import pool

SCENARIOS = {}
STRESS = bool(os.environ.get("STRESS"))  # `make test-stress` runs the scenarios at full length


def scenario(function):
    SCENARIOS[function.__name__] = function


@scenario
def many_threads_share_a_model_from_its_first_run():
    system.allowed_cpus = lambda: 3
    model, sides = weldnn.load(classifier()), [24, 24, 24, 9, 17, 30] * 20
    with ThreadPoolExecutor(6) as callers, meanwhile(lambda n: weldnn.set_num_threads(1 + n % 3)):
        answers = [*callers.map(lambda side: model(image(side))[0], sides)]
    alone = {side: serve(weldnn.load(classifier()), side) for side in set(sides)}
    assert all(map(np.array_equal, answers, map(alone.get, sides)))


@scenario
def fork_after_a_run():
    model = weldnn.load(classifier())
    answer = serve(model)
    kept = answer.copy()

    def child():
        assert len(start_workers(model)) == 1
        assert np.array_equal(serve(model), kept)
        answer.fill(0)
        compile_something_new(model, 13)

    in_forked_child(child)
    assert np.array_equal(answer, kept)
    assert np.array_equal(serve(model), kept)


@scenario
def fork_while_another_thread_runs():
    model, x = weldnn.load(classifier()), image(200)
    model(x), serve(model)
    with meanwhile(lambda _: model(x)):
        for _ in range(5):
            in_forked_child(serve, model)


@scenario
def fork_while_another_thread_plans():
    model = weldnn.load(classifier())
    serve(model)
    with meanwhile(lambda turn: model(image(30 + turn % 300))):
        for _ in range(5):
            in_forked_child(serve, model, 13)


@scenario
def fork_while_another_thread_compiles():
    model = weldnn.load(classifier())
    serve(model)
    with meanwhile(new_kernel):
        for _ in range(3):
            in_forked_child(compile_something_new, model, 13)


@scenario
def fork_while_another_thread_imports():
    with meanwhile(lambda _: serve(weldnn.load(classifier()))):
        while "weldnn.graph.plan.planner" not in sys.modules:
            time.sleep(0.001)
        in_forked_child(lambda: serve(weldnn.load(classifier())))


@scenario
def an_interrupt_during_an_import_spoils_nothing():
    def find_spec(name, *_):
        if name == "weldnn.onnx.operators.pointwise":
            sys.meta_path.remove(finder)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.meta_path.insert(0, finder := SimpleNamespace(find_spec=find_spec))
    try:
        weldnn.load(classifier())
    except KeyboardInterrupt:
        serve(weldnn.load(classifier(), strict=True))
    else:
        raise AssertionError("the interrupt was lost")


@scenario
def a_forked_child_counts_its_own_cores():
    del os.environ["WELDNN_NUM_THREADS"]
    model = weldnn.load(classifier())
    serve(model)

    def pinned_child(threads):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert (weldnn.get_num_threads(), start_workers(model)) == (threads, set())

    in_forked_child(pinned_child, 1)
    weldnn.set_num_threads(3)
    in_forked_child(pinned_child, 3)


@scenario
def spawn_with_a_pickled_model():
    model, layer = weldnn.load(classifier()), weldnn.Conv(image(3), activation="elu")
    answers = serve(model), layer(image(9))
    assert np.array_equal(serve(pickle.loads(pickle.dumps(model))), answers[0])
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert np.array_equal(process.submit(model, image(24)).result()[0], answers[0])
        assert np.array_equal(process.submit(layer, image(9)).result(), answers[1])


@scenario
def threads_follow_the_cgroup_quota():
    del os.environ["WELDNN_NUM_THREADS"]
    root = Path("root")
    files = {
        "proc/self/cgroup": "0::/web\n",
        "proc/self/mountinfo": "46 36 0:42 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/web/cpu.max": "250000 100000\n",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    linux.cgroup_quota = partial(linux.cgroup_quota, root)
    system.cpus_by_core = lambda: [2] * 32
    model = weldnn.load(classifier())
    assert len(start_workers(model)) == 2
    assert weldnn.get_num_threads() == 3
    serve(model)


@kernel
def count_up(k, counts, times):
    for (item,) in k.work(counts.shape[0]):
        for _ in k.loop(times):
            counts[item].store(counts[item].scalar() * 0.5 + 1.0)


@scenario
def ctrl_c_ends_a_long_run_and_spoils_nothing():
    model, counts, region = weldnn.load(classifier()), np.zeros(2, np.float32), external([2])
    answer = serve(model)
    hours = Program([count_up(region, 10**7).over(2)] * 200_000, [region])

    def press_once_it_runs():
        while not counts.any():
            time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=press_once_it_runs).start()
    try:
        hours.run(counts)
    except KeyboardInterrupt:
        assert np.array_equal(on_another_thread(serve, model), answer)
    else:
        raise AssertionError("the run ended by itself")


def interrupt_at_random(calls, times, within):
    """Go round the calls, and check that each interrupt, `within` so many seconds, arrives."""
    rng, calls, raised = random.Random(0), cycle(calls), []

    def interrupt(*_):
        raised.append(True)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(times):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, within))
            while not raised:
                next(calls)()
        except KeyboardInterrupt:
            raised.clear()
        assert not raised, "an interrupt was swallowed"


@scenario
def interrupts_of_small_runs_all_arrive_and_spoil_nothing():
    model, weight = weldnn.load(classifier()), np.ones((16, 3, 3, 3), np.float32)
    layer, norm, x = weldnn.Conv(weight), weldnn.BatchNorm(3), image(80)
    runs = [lambda x: model(x)[0], layer, partial(weldnn.conv, weight=weight)]
    calls = [partial(run, image(side)) for run in runs for side in (5, 40)]  # 40 is recycled
    answers = [call() for call in calls]
    calls.append(partial(norm, x, training=True))
    calls[-1]()
    interrupt_at_random(calls, 10_000, within=5e-4)
    for call, answer in zip(calls[:-1], answers, strict=True):
        assert np.array_equal(on_another_thread(call), answer)
    assert np.isfinite(on_another_thread(calls[-1])).all()


@scenario
def interrupts_of_planning_and_compiling_all_arrive_and_spoil_nothing():
    model_module.PLANS_KEPT, compiler._loaded.capacity, weldnn.primitive_cache.capacity = 4, 4, 2
    model, turns = weldnn.load(classifier()), count()
    answer, before = serve(model), compiler._loaded.misses
    calls = [lambda: model(image(5 + next(turns) % 9)), lambda: new_kernel(next(turns) % 9)]
    interrupt_at_random(calls, 3000 if STRESS else 200, within=0.02)
    assert compiler._loaded.misses > before + 50
    assert np.array_equal(on_another_thread(serve, model), answer)
    on_another_thread(compile_something_new, model, 13)


@scenario
def interrupts_while_workers_start_and_stop_leave_a_whole_pool():
    system.allowed_cpus = lambda: 3
    model, x = weldnn.load(classifier()), image(24)
    answer = on_another_thread(serve, model)
    calls = [partial(weldnn.set_num_threads, 3), partial(model, x), pool.stop, partial(model, x)]
    for _ in range(1000 if STRESS else 100):
        random.shuffle(calls)
        interrupt_at_random(calls, 3, within=1e-3)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        assert np.array_equal(model(x)[0], answer)
        team = pool.team()
        assert all(team._handles)
        assert not team.words[executor.STOPPING]


@scenario
def the_main_thread_runs_no_finalizer_even_when_caches_overflow():
    model_module.PLANS_KEPT, compiler._loaded.capacity, weldnn.primitive_cache.capacity = 4, 1, 1
    model, called = weldnn.load(classifier()), set()
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    for side in range(40, 50):
        model(image(side)), new_kernel(side), weldnn.Conv(image(3))(image(side))
    del model
    gc.collect()
    sys.setprofile(None)
    assert any(code.co_qualname == "plan_graph" for code in called)
    assert not [code for code in called if code.co_name == "__del__"]
    assert not [code for code in called if re.search("weakref|llvmlite", code.co_filename)]
    assert sum(type(thing) is Code for thing in gc.get_objects()) < compiler._loaded.misses / 2


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20


@scenario
def memory_levels_off_when_thumbnails_push_out_a_large_image():
    cache._MOST_PLANS_OF_A_CLASS = 0  # as for a model whose every size needs its own plan
    if not STRESS:
        model_module.PLANS_KEPT = 4
    model = weldnn.load(residual_network((64, 128, 256, 512) if STRESS else (64, 128, 256)))
    thumbnails = [(32 + n // 20, 32 + n % 20) for n in range(model_module.PLANS_KEPT + 4)]
    levels = []
    for _ in range(6):
        for size in [*thumbnails, (480, 640)]:
            model(np.ones((1, 3, *size), np.float32))
        levels.append(resident_mib())
    assert model._plans.hits == 0
    assert levels[-1] < levels[1] + 16, levels
    held = sum(slot.entry.program.nbytes for slot in model._plans._slots.values())
    packed = (model._plans.nbytes - held) / 2**20
    del model
    assert resident_mib() < levels[-1] - packed / 2


def bytecodes_of(call):
    counter = count()

    def trace(frame, *_):
        frame.f_trace_opcodes = True
        next(counter)
        return trace

    sys.settrace(trace)
    call()
    sys.settrace(None)
    return next(counter)


@scenario
def results_that_were_held_slow_nothing_and_go_with_the_model():
    g = weldnn.GraphBuilder()
    model = g.compile(g.conv(g.input("x", (1, 3, 32, 32)), np.ones((16, 3, 1, 1))))
    run = partial(model, np.ones((1, 3, 32, 32), np.float32))
    run(), bytecodes_of(run)
    work, start, many = bytecodes_of(run), resident_mib(), 20_000 if STRESS else 2000
    results = [run() for _ in range(many)]
    assert resident_mib() > start + 0.9 * many * results[0].nbytes / 2**20
    del results
    # The 256 blocks that are kept, and the heap that Python's own objects took.
    assert resident_mib() < start + 24 + many / 1024
    assert bytecodes_of(run) <= work
    idle = resident_mib()
    del model, run
    assert resident_mib() < min(idle - 12, start + 12)


@scenario
def workers_leave_signals_to_the_program():
    (worker,) = start_workers(weldnn.load(classifier()))
    status = Path(f"/proc/self/task/{worker}/status").read_text()
    blocked = int(status.partition("SigBlk:")[2].split()[0], 16)
    assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM))
    weldnn.set_num_threads(3)
    serve(weldnn.load(classifier()))
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, []) & {signal.SIGINT, signal.SIGTERM}


@scenario
def an_idle_model_uses_no_cpu():
    model = weldnn.load(classifier())
    (worker,) = start_workers(model)

    def activity():
        """Its state, and how often it left a core. A spinning thread is running, or ready to."""
        lines = Path(f"/proc/self/task/{worker}/status").read_text().splitlines()
        return [line for line in lines if "State" in line or "ctxt_switches" in line]

    def rests():
        before, spent = activity(), time.process_time()
        time.sleep(0.3)
        is_asleep = "sleeping" in before[0] and activity() == before
        return is_asleep and time.process_time() - spent < 0.03

    assert any(rests() for _ in range(20))
    serve(model)


@scenario
def several_processes_fill_one_disk_cache():
    os.environ["WELDNN_CACHE_DIR"] = "shared"
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(3)

    def fill():
        together.wait()
        serve(weldnn.load(classifier()))

    children = [fork.Process(target=fill, daemon=True) for _ in range(together.parties)]
    for action in ("start", "join"):
        for child in children:
            getattr(child, action)()
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert all(disk_cache.read(entry.name) for entry in disk_cache.folder().iterdir())
    backend._optimized = None  # nothing is left to compile
    serve(weldnn.load(classifier()))


@scenario
def a_user_without_a_home_folder():
    for name in ("WELDNN_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        os.environ.pop(name, None)
    __import__("pwd").getpwuid = {}.__getitem__
    serve(weldnn.load(classifier()))
    assert not [*Path().iterdir()]


def _leave_a_daemon_thread(work):
    busy = threading.Event()

    def repeat():
        for turn in count():
            work(turn)
            busy.set()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    busy.wait()
    return thread


@scenario
def exit_while_a_daemon_thread_runs():
    model, x = weldnn.load(classifier()), image(100)
    _leave_a_daemon_thread(lambda _: model(x))


@kernel
def slow_to_compile(k, x):
    for i in range(1000):
        x[i].store(x[i + 1].scalar() * float(i) + x[i + 2].scalar())


@scenario
def exit_while_a_daemon_thread_compiles():
    os.environ["WELDNN_CACHE_DIR"] = "empty"
    optimized, is_in_llvm, x = backend._optimized, threading.Event(), external([2000])

    def announce(*arguments):
        module = optimized(*arguments)
        is_in_llvm.set()
        return module

    backend._optimized = announce
    threading.Thread(target=Program, args=([slow_to_compile(x)], [x]), daemon=True).start()
    is_in_llvm.wait()
    time.sleep(0.02)


@scenario
def an_exit_handler_may_still_use_a_model():
    model = weldnn.load(classifier())
    serve(model)
    compiling = _leave_a_daemon_thread(new_kernel)
    atexit._run_exitfuncs()  # as for a handler that was registered before weldnn's
    compiling.join(PATIENCE)
    assert not compiling.is_alive()
    before = thread_ids()
    compile_something_new(model, 13)
    assert thread_ids() <= before


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]]()
