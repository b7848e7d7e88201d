import numpy as np
import pytest

import weldnn
from benchmarks.harness.simulator import BANDWIDTH, Layer, Stretch, simulate
from benchmarks.harness.simulator.plans import planning_for
from benchmarks.harness.simulator.replay import Deal, Latencies, replay
from benchmarks.harness.simulator.timing import Memory, Timer, steadied, time_in_turns
from tests.residual_network import residual_network
from weldnn.runtime import Program, external, kernel

FREE = Latencies(transfer=0, look=0)


@pytest.mark.parametrize(
    ("grains", "threads", "seconds"),
    [
        ([1] * 64, 16, 4),
        ([1] * 17, 16, 2),  # one is left over
        ([1] * 4, 16, 1),
        ([9, 1, 1, 1], 4, 9),
        ([5, 5, 1, 1], 2, 7),  # the second thread steals the first's second grain
        ([4, 4, 4, 4, 0, 0, 0, 0], 2, 8),
        ([4, 4, 0, 0, 0, 0, 0, 0], 2, 8),  # a claim of two cannot be shared any more
    ],
)
def test_a_step_lasts_until_its_last_claim_ends(grains, threads, seconds):
    assert replay(grains, threads, FREE) == seconds


@pytest.mark.parametrize(("grains", "threads"), [([3, 4], 1), ([7], 64)])
def test_a_step_that_is_not_shared_pays_no_latency(grains, threads):
    assert replay(grains, threads, Latencies(transfer=1, look=1)) == 7


def test_a_shared_step_pays_for_the_pools_words():
    # Two lines to announce it, a worker's read, its claim, its own report, three reports to
    # the root in turn, and the caller's read of those.
    assert replay([100] * 4, 4, Latencies(transfer=1, look=0)) == 100 + 2 + 1 + 1 + 1 + 3 + 1


def test_the_last_report_climbs_the_tree():
    def seconds(slow):
        grains = [1000 if thread == slow else 100 for thread in range(64)]
        return replay(grains, 64, Latencies(transfer=1, look=0))

    assert [seconds(slow) - seconds(1) for slow in (4, 5, 20, 21, 63)] == [0, 1, 1, 2, 2]


def test_threads_without_a_grain_cost_nothing():
    assert replay([9, 5, 7], 64, Latencies(1, 1)) == replay([9, 5, 7], 3, Latencies(1, 1))


def test_a_thief_pays_for_each_range_that_it_looks_at():
    # The third thread finds the first's range empty, and then takes the second's last grain.
    assert replay([5, 5, 90, 0, 0], 3, Latencies(transfer=0, look=1)) == 2 + 90


def test_claims_shrink_by_thirds():
    assert [*map(len, Deal(36, 2).calls(1))] == [6, 4, 3, 2, 1, 1, 1]


@kernel
def note_calls(k, ends):
    ends[k.begin].store(k.end)


def test_the_calls_are_those_that_the_pool_makes(set_threads):
    """Whoever takes a claim, and from whichever end, a call starts and ends between claims."""
    region, ends, deal = external([5000], np.int64), np.zeros(5000, np.int64), Deal(5000, 2)
    set_threads(2)
    Program([note_calls(region).over(5000)], [region]).run(ends)
    borders = {deal.grains_in(range(claim)).stop for claim in range(1, deal.claims + 1)}
    assert {5000, 2500} <= {*ends[ends > 0].tolist()} <= borders


def test_noise_is_no_imbalance_but_stays_in_the_sum():
    rounds = np.array([[4, 1, 5, 2], [1, 4, 7, 2], [1, 1, 6, 2]], float)
    assert steadied(rounds, np.array([0, 0, 1, 2])).tolist() == [2.5, 2.5, 6, 2]


def layer(name, seconds, work=None, nbytes=0):
    return Layer(name, "kernel", [1], nbytes, work or seconds, seconds)


def test_a_chain_is_compared_with_the_layers_that_it_joins():
    alone = [layer("a", 8), layer("b", 16), layer("d", 8)]
    shared = [layer("a", 3, 9), layer("b", 4, 12), layer("c", 4, 12), layer("d", 2, 7)]
    whole = Stretch(alone, shared)
    assert (whole.work, whole.speed_up) == (40 / 32, 32 / 13)
    found = [([x.name for x in part.shared], part.lost_seconds(4)) for part in whole.limits(4)]
    assert found == [(["b", "c"], 4), (["a"], 1), (["d"], 0)]


def test_memory_bounds_each_layer_by_itself():
    shared = [layer("a", 1, nbytes=3 * BANDWIDTH), layer("b", 2, nbytes=BANDWIDTH)]
    assert Stretch([layer("a", 20), layer("b", 20)], shared).speed_up_from_memory == 8


@kernel
def count_visits(k, visits):
    for (item,) in k.work(visits.shape[0]):
        visits[item].store(visits[item].scalar() + 1)


@pytest.mark.parametrize(("threads", "grains"), [(1, [1, 1, 1]), (16, [100, 25, 1])])
def test_a_round_runs_every_item_once(threads, grains):
    region, visits = external([100], np.int64), np.zeros(100, np.int64)
    steps = [count_visits(region).over(100, cycles=cycles) for cycles in (4000, 1000, 1)]
    program = Program(steps, [region])
    memory = Memory([program])
    memory.slots = lambda *_: [visits.ctypes.data]
    timer = Timer(program, threads, memory)
    time_in_turns([timer])
    assert (visits == len(steps)).all()
    assert [*map(len, timer.grain_seconds())] == grains


def test_winograd_does_not_recompute_what_only_the_simulation_spoils():
    model = weldnn.load(residual_network((64,)))
    program = model._parts({"x": np.zeros((1, 3, 224, 224), np.float32)})[0].program
    timer = Timer(program, 16, Memory([program]))
    pairs = zip(program.plan.kernels, program._code, timer._code, strict=True)
    replaced = {
        dict(source.constants)["emit"].__name__
        for source, code, address in pairs
        if address != code.address
    }
    assert replaced == {"add_row"}


def test_the_layers_are_those_of_the_plan_for_so_many_threads():
    model, plans = weldnn.load(residual_network((16, 32))), {}
    for threads in 1, 16:
        with planning_for(threads):
            plans[threads] = model._parts({"x": np.zeros((1, 3, 128, 128), np.float32)})[0].program
    whole = simulate(plans, rounds=1).against_one(16)
    assert [x.name for x in whole.shared] == [entry.name for entry in plans[16].plan.entries]
    assert [x.items for x in whole.shared] != [x.items for x in whole.alone]
