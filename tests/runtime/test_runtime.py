import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weldnn
from weldnn.core.integers import round_up
from weldnn.core.system.linux import cgroup_quota
from weldnn.runtime import (
    Program,
    arena,
    empty,
    external,
    external_like,
    fuse,
    kernel,
    memory,
    scratch,
)
from weldnn.runtime.arena import plan_arena
from weldnn.runtime.memory import RECYCLED_BLOCKS, Recycler, Slabs
from weldnn.runtime.regions import Buffer, Storage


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
    between = scratch([50], np.float32).new_axis(0, 40)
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
def test_denormals_are_flushed_only_in_the_steps_that_ask(set_threads, threads):
    set_threads(threads)
    tiny = np.full(100_000, 1e-40, np.float32)
    flushed, kept = np.ones((2, len(tiny)), np.float32)
    x, first, second = (external_like(tiny) for _ in range(3))
    steps = [affine(x, first, 1e10, 0.0).flushing_denormals(), affine(x, second, 1e10, 0.0)]
    Program(steps, [x, first, second]).run(tiny, flushed, kept)
    assert not flushed.any()
    np.testing.assert_array_equal(kept, tiny * np.float32(1e10))
    assert (tiny * np.float32(0.5)).view(np.int32).all()


def uses_of(lives):
    spans = {Buffer(Storage.TEMPORARY, size): sorted(times) for *times, size in lives}
    return spans, sorted(((t, b) for b in spans for t in spans[b]), key=lambda use: use[0])


def meet(a, b):
    return a[0] <= b[1] and b[0] <= a[1]


LIVES = st.lists(st.tuples(*[st.integers(0, 40)] * 2, st.integers(0, 5000)), max_size=25)


@pytest.mark.parametrize("passes", [1, arena._MOST_PASSES])
@given(LIVES)
def test_buffers_alive_together_never_share_bytes(passes, lives):
    spans, uses = uses_of(lives)
    with patch.object(arena, "_MOST_PASSES", passes):
        offsets, total = plan_arena(uses)
    assert all(offsets[b] + b.nbytes <= total for b in spans)
    for a, b in combinations(spans, 2):
        if meet(spans[a], spans[b]):
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


@given(LIVES)
def test_each_buffer_takes_the_lowest_gap_that_larger_ones_leave(lives):
    spans, uses = uses_of(lives)
    offsets, placed = plan_arena(uses)[0], {}
    for buffer in sorted(offsets, key=lambda buffer: -buffer.nbytes):
        size = round_up(buffer.nbytes, 64)
        taken = [placed[other] for other in placed if meet(spans[other], spans[buffer])]
        assert offsets[buffer] == min(
            offset
            for offset in [0, *(stop for _, stop in taken)]
            if all(stop <= offset or offset + size <= start for start, stop in taken)
        )
        placed[buffer] = offsets[buffer], offsets[buffer] + size


def test_a_line_of_steps_needs_two_buffers():
    buffers = [Buffer(Storage.TEMPORARY, 1024) for _ in range(9)]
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
    recycler = Recycler()
    recycler.empty([2**18]).fill(7)
    assert (recycler.empty([2**18]) == 7).all()


def test_one_run_borrows_an_idle_block_of_any_size():
    recycler = Recycler()
    _, address = recycler.lend(2**24)
    del _
    assert recycler.lend(2**20, for_one_run=True)[1] == address
    assert recycler.lend(2**20)[1] != address


def test_a_recycler_keeps_few_blocks_and_none_once_it_is_gone():
    recycler = Recycler()
    results = [recycler.empty([2**14]) for _ in range(3 * RECYCLED_BLOCKS)]
    assert len({result.ctypes.data for result in results}) == len(results)
    pages, last = [weakref.ref(result.base.base.obj) for result in results], results[-1]
    del results
    assert sum(page() is not None for page in pages) == RECYCLED_BLOCKS
    del recycler
    assert [page() for page in pages if page() is not None] == [last.base.base.obj]


def test_a_recycler_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(memory, "RECYCLED_BYTES", 2**26)
    recycler = Recycler()
    for megabytes in range(1, 21):
        recycler.lend(megabytes * 2**20)
    assert sum(loan.nbytes for loan in recycler._loans) <= (1.5 * 20 + 8) * 2**20
    held = [recycler.lend(nbytes) for nbytes in [2**24] * 9 + [2**27]]
    assert sum(loan.nbytes for loan in recycler._loans) == 2**26 < held[-1][0].nbytes


def test_threads_never_get_the_same_block():
    recycler = Recycler()

    def keeps_its_own(number):
        array = recycler.empty([2**14], np.int32)
        array.fill(number)
        return (array == number).all()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(keeps_its_own, range(4000)))


def test_slabs_hold_aligned_arrays_of_any_type():
    slabs = Slabs()
    arrays = [slabs.empty((3, n), t) for n in (0, 5, 999) for t in (np.int8, np.float32, np.int64)]
    for number, array in enumerate(arrays):
        array.fill(number)
    assert all((array == number).all() for number, array in enumerate(arrays))
    assert all(array.ctypes.data % 64 == 0 for array in arrays)


def test_memory_is_reused_only_after_its_last_view_dies():
    first = empty([300_001])
    address, view = first.ctypes.data, first[5:]
    del first
    second = empty([300_001])
    assert second.ctypes.data != address
    del view
    assert empty([300_001]).ctypes.data == address


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100"}


V1, V2 = "- cgroup cgroup rw,cpuacct,cpu", "shared:4 - cgroup2 none rw"


@pytest.mark.parametrize(
    ("groups", "mounts", "files", "quota"),
    [
        ("0::/a/b", [f"/ /g rw {V2}"], {"g/a/cpu.max": "150 100", "g/a/b/cpu.max": "max 9"}, 1.5),
        ("0::/", [f"/ /g rw {V2}"], {"g/cpu.max": "max 100000"}, np.inf),
        ("3:cpu,cpuacct:/", [f"/ /g rw {V1}"], v1_quota("g", -1), np.inf),
        ("3:cpu,cpuacct:/a", [rf"/ /my\040cg rw {V1}"], v1_quota("my cg/a", 300), 3),
        ("3:cpu,cpuacct:/pod/a", [f"/pod /g rw {V1}"], v1_quota("g/a", 200), 2),
        ("3:cpu,cpuacct:/hidden", [f"/ /g rw {V1}"], v1_quota("g", 400), 4),
        ("3:cpu,cpuacct:/moved", [f"/pod /g rw {V1}"], v1_quota("g", 400), 4),
        (
            "4:cpuset:/b\n3:cpu,cpuacct:/a\n0::/b",
            ["/ /cpu rw - cgroup cgroup rw,cpuset", f"/ /g rw {V1}", f"/ /u rw {V2}"],
            v1_quota("g/a", 500) | v1_quota("g/b", 100) | v1_quota("cpu/a", 100),
            5,
        ),
        ("0::/a", [], {}, np.inf),
    ],
)
def test_cgroup_quotas(tmp_path, groups, mounts, files, quota):
    table = "\n".join(f"37 36 0:33 {mount}" for mount in ["/ / rw - ext4 /dev/a rw", *mounts])
    for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": table, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quota(tmp_path) == quota


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(count):
    with pytest.raises(weldnn.WeldnnError, match=r"n must be (from 1 to 1024|a whole number)"):
        weldnn.set_num_threads(count)
