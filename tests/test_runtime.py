from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weldnn
from weldnn.core.machine import cpu_quota
from weldnn.runtime import Program, empty, external, external_like, fuse, kernel, scratch
from weldnn.runtime.arena import plan_arena
from weldnn.runtime.memory import Lease
from weldnn.runtime.regions import Buffer, Home


@kernel
def scale_and_add(k, src, dst, factor, addend):
    for index in k.work(*dst.shape):
        dst[index].store(src[index].scalar() * factor + addend)


def affine(src, dst, factor, addend):
    return scale_and_add(src, dst, factor, addend).over(dst.size)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_each_item_runs_once_and_steps_keep_their_order(set_threads, threads):
    set_threads(threads)
    counts, region, expected = np.zeros(997, np.float32), external([997]), np.zeros(997)
    lengths = np.random.default_rng(0).integers(0, 997, 300).tolist()
    # Reversing makes each step read what other threads wrote in the step before.
    steps = [affine(region[:n][::-1], region[:n][::-1], -1.0, 1.0 * n) for n in lengths]
    program = Program(steps + [affine(region, region, 1.0, 1.0)], [region])
    for _ in range(5):
        program.run(counts)
        for n in lengths:
            expected[:n] = n - expected[:n]
        expected += 1
    np.testing.assert_array_equal(counts, expected)


def test_fused_steps_pass_data_through_scratch(set_threads):
    set_threads(3)
    x = np.arange(40 * 100, dtype=np.float32).reshape(40, 100)
    y, src, dst = np.zeros_like(x), external_like(x), external_like(x)
    between = scratch([50]).new_axis(0, 40)
    bands = [
        [affine(src[:, half], between, 2.0, 0.0), affine(between, dst[:, half], 1.0, 5.0)]
        for half in (slice(50), slice(50, None))
    ]
    program = Program([fuse(bands, rounds=40)], [src, dst])

    def run(offset):
        result = np.zeros_like(y)
        program.run(x + offset, result)
        return np.array_equal(result, 2 * (x + offset) + 5)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(run, range(40)))


@pytest.mark.parametrize("threads", [1, 2])
def test_denormals_are_flushed_inside_and_kept_outside(set_threads, threads):
    set_threads(threads)
    tiny = np.full(100_000, 1e-40, np.float32)
    result, regions = np.ones_like(tiny), [external_like(tiny), external_like(tiny)]
    Program([affine(*regions, 1e10, 0.0)], regions).run(tiny, result)
    assert not result.any()
    assert (tiny * np.float32(0.5)).view(np.int32).all()


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 5000)), max_size=12))
def test_buffers_alive_together_never_share_bytes(lives):
    spans = {Buffer(Home.TEMPORARY, size): sorted(times) for *times, size in lives}
    uses = sorted(((t, b) for b, times in spans.items() for t in times), key=lambda use: use[0])
    offsets, total = plan_arena(uses)
    assert all(offsets[b] + b.nbytes <= total for b in spans)
    for a, b in combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_a_line_of_steps_needs_two_buffers():
    buffers = [Buffer(Home.TEMPORARY, 1024) for _ in range(9)]
    assert plan_arena((t, b) for t in range(8) for b in buffers[t : t + 2])[1] == 2048


@given(
    st.permutations(range(4)), st.sampled_from([(24, 5), (2, 60), (6, 1, 4, 5), (120,), (5, 24)])
)
def test_a_region_reshapes_exactly_when_numpy_needs_no_copy(order, shape):
    array = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5).transpose(order)
    region, reshaped = external_like(array).reshape(*shape), array.reshape(shape)
    assert (region is not None) == np.shares_memory(array, reshaped)
    if region:
        seen = np.lib.stride_tricks.as_strided(array, shape, [4 * s for s in region.strides])
        np.testing.assert_array_equal(seen, reshaped)


def test_a_block_that_was_rounded_up_to_a_huge_page_is_reused():
    block = Lease(2**20).block
    assert Lease(2**20).block is block


def test_memory_is_reused_only_after_its_last_view_dies():
    first = empty([300_001])
    address, view = first.ctypes.data, first[5:]
    del first
    second = empty([300_001])
    assert second.ctypes.data != address
    del view
    assert empty([300_001]).ctypes.data == address


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("3:cpu:/hidden", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "50000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1"}, float("inf")),
    ],
)
def test_cgroup_quotas(tmp_path, groups, files, quota):
    mounted = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **mounted}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == quota


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(weldnn.WeldnnError, match=r"n must be (from 1 to 1024|a whole number)"):
        weldnn.set_num_threads(count)
