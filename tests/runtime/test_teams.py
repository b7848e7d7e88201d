"""Which threads serve a run, and how they share its steps."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import weldnn
from weldnn.core.system import system
from weldnn.jit.system import atomic_add, atomic_load, call_system, nanoseconds, native_calls
from weldnn.runtime import Program, executor, external, kernel
from weldnn.runtime.pool import limiting, pool

PATIENCE = 60  # seconds; only a hang comes near it


@kernel
def count_visits(k, visits):
    for (item,) in k.work(visits.shape[0]):
        atomic_add(visits[item], 1)


@kernel
def meet(k, arrived, seen, parties):
    """Each item waits until so many have begun, which takes a thread for each."""
    for (item,) in k.work(seen.shape[0]):
        atomic_add(arrived[0], 1)
        since = nanoseconds(k)
        with k.repeat() as leave_if:
            is_late = nanoseconds(k) - since > PATIENCE * 10**9
            leave_if((atomic_load(arrived[0]) >= parties) | is_late)
            call_system(native_calls(k).sched_yield)
        seen[item].store(atomic_load(arrived[0]))


def meeting(items, parties):
    """Gives a call that takes the shared count, and returns the least that an item saw of it."""
    regions = external([1], np.int64), external([items], np.int64)
    program = Program([meet(*regions, parties).over(items)], regions)

    def run(arrived):
        seen = np.zeros(items, np.int64)
        program.run(arrived, seen)
        return seen.min()

    return run


def nobody():
    return np.zeros(1, np.int64)


def seat_words(team, word):
    return team.words[executor.MAILBOXES + word :: executor.MAILBOX]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_until_workers_sleep():
    wait_until(lambda: all(seat_words(pool.team(), executor.ASLEEP)[1:]))


@pytest.mark.parametrize("threads", [2, 5, 6, 23, 90])
def test_each_item_runs_once_at_any_depth_of_the_tree(set_threads, threads):
    set_threads(threads)
    rng, region = np.random.default_rng(0), external([30_000], np.int64)
    lengths = np.geomspace(1, 30_000, 200).astype(int)
    steps = [
        count_visits(region[:n]).over(n, cycles=rng.choice([500, 4000]))
        for n in rng.permutation(lengths).tolist()
    ]
    program, visits = Program(steps, [region]), np.zeros(30_000, np.int64)
    for _ in range(10):
        program.run(visits)
    np.testing.assert_array_equal(visits, 10 * (np.arange(30_000)[:, None] < lengths).sum(1))


def test_every_sleeper_is_woken_for_a_step_that_needs_it(set_threads):
    set_threads(23)
    run = meeting(23, parties=23)
    for _ in range(3):
        assert run(nobody()) == 23
        wait_until_workers_sleep()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_step_wakes_only_some(set_threads):
    set_threads(12)
    pool.stop()
    everyone, three = meeting(12, parties=12), meeting(3, parties=3)
    pool.team()  # this compiles, on threads of its own
    others = {*Path("/proc/self/task").iterdir()}
    everyone(nobody())
    workers = {*Path("/proc/self/task").iterdir()} - others

    def times_run():
        wait_until_workers_sleep()
        wait_until(lambda: all("sleeping" in (w / "status").read_text() for w in workers))
        return [(worker / "status").read_text().partition("voluntary")[2] for worker in workers]

    before = times_run()
    assert three(nobody()) == 3
    assert (len(workers), sum(map(str.__ne__, before, times_run()))) == (11, 2)


def test_the_caller_does_the_work_of_threads_that_the_system_refuses(set_threads, monkeypatch):
    set_threads(7)
    pool.stop()
    start = system.start_threads
    monkeypatch.setattr(
        system, "start_threads", lambda threads, code, words: start(threads[1:], code, words[1:])
    )
    region, visits = external([999], np.int64), np.zeros(999, np.int64)
    Program([count_visits(region).over(999)] * 50, [region]).run(visits)
    assert (visits == 50).all()


def test_no_more_threads_start_than_can_run(set_threads, monkeypatch):
    monkeypatch.setattr(system, "allowed_cpus", lambda: 3)
    set_threads(8)
    pool.stop()
    assert meeting(3, parties=3)(nobody()) == 3
    assert (weldnn.get_num_threads(), pool.team().threads) == (8, 3)


@pytest.mark.parametrize("sizes", [(2, 2, 2), (2, 4)])
def test_runs_that_fit_in_the_pool_go_side_by_side(set_threads, sizes):
    set_threads(6)
    arrived, runs = nobody(), []

    def run(threads):
        with limiting(threads):
            return meeting(threads, parties=6)(arrived)

    with ThreadPoolExecutor(len(sizes)) as callers:
        for threads in sizes:
            runs.append(callers.submit(run, threads))
            wait_until(lambda: arrived[0] == sum(sizes[: len(runs)]))
    assert [run.result() for run in runs] == [6] * len(sizes)


def test_runs_that_do_not_fit_share_the_teams_that_do(set_threads):
    set_threads(5)
    pool.stop()
    region = external([4000], np.int64)
    program = Program([count_visits(region).over(4000)] * 20, [region])

    def run(_):
        visits = np.zeros(4000, np.int64)
        with limiting(2):
            program.run(visits)
        return (visits == 20).all()

    with ThreadPoolExecutor(8) as callers:
        assert all(callers.map(run, range(200)))
    assert len(pool._teams) <= 2


def test_a_brief_run_does_not_wait_for_a_busy_team(set_threads, monkeypatch):
    set_threads(2)
    monkeypatch.setattr("weldnn.runtime.program._BRIEF_RUN", 60)
    region, visits = external([100], np.int64), np.zeros(100, np.int64)
    program, team = Program([count_visits(region).over(100)], [region]), pool.team()
    program.run(visits)
    monkeypatch.setattr(team, "is_busy", True)
    with ThreadPoolExecutor(1) as other, team.lock:
        other.submit(program.run, visits).result(timeout=20)
    assert (visits == 2).all()
