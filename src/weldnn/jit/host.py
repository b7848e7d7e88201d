"""Which target to compile for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from weldnn.core.errors import ArgumentError
from weldnn.core.system import system
from weldnn.core.target import TARGETS, Costs, Target
from weldnn.jit import cpuid
from weldnn.jit.compiler import host_triple

_LEVEL_3 = {"avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"}
NEEDED_FEATURES = {
    "avx512": _LEVEL_3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "avx2": _LEVEL_3,
}
AMX_FEATURES = {"amx-tile", "amx-bf16", "amx-int8"}
_DOT_PRODUCTS = {
    "avx512": {"avx512vnni", "avx512bf16", *AMX_FEATURES},
    "avx2": {"avxvnni"},
    "neon": {"dotprod", "bf16"},
    "generic": set(),
}
_overrides: list[Target] = []


@cache
def host_targets() -> dict[str, Target]:
    """The targets that this machine can run, by name, fastest first."""
    triple, halved = host_triple(), None
    if triple.startswith("x86_64"):
        features, halved = cpuid.features(), cpuid.halved_instruction_set()
        names = [name for name, needs in NEEDED_FEATURES.items() if needs <= features]
        if not (features >= AMX_FEATURES and system.request_amx()):
            features -= AMX_FEATURES
    else:
        features, names = system.arm_features(), ["neon"]
    sizes, default = system.cache_sizes(), TARGETS["generic"]
    l1, l2, l3 = sizes.get(1, default.l1), sizes.get(2, default.l2), sizes.get(3, default.l3)
    host: dict[str, Any] = {"triple": triple, "l1": l1, "l2": l2, "l3": l3}
    is_intel = triple.startswith("x86_64") and "sse4a" not in features  # which only AMD has
    is_zen5 = "sse4a" in features and "avx512" in names and not halved
    return {
        name: TARGETS[name]._replace(
            **host,
            features=tuple(sorted(features & _DOT_PRODUCTS[name])),
            costs=Costs(
                fma_rate=1 if name == halved else 2,
                has_quick_bfloat16=not is_intel,
                widens_beside_fma="sse4a" in features,
                cold_bytes=Costs().cold_bytes + ("sse4a" in features),  # AMD's cores stream faster
                adds_beside_fma=is_zen5 and name == "avx512",
                streams_into_l1=is_zen5,
            ),
        )
        for name in [*names, "generic"]
    }


@cache
def _chosen_target(threads: int) -> Target:
    targets = host_targets()
    name = os.environ.get("WELDNN_ISA", "").strip().lower() or next(iter(targets))
    if name not in targets:
        raise ArgumentError(
            f"WELDNN_ISA must be one that this processor runs ({', '.join(targets)}), got {name!r}"
        )
    return targets[name]._replace(threads=min(threads, system.usable_cpus()))


def active_target(threads: int = 1) -> Target:
    """The target to plan for. It cuts work for `threads`, or for the usable CPUs if fewer."""
    return _overrides[-1] if _overrides else _chosen_target(threads)


@contextmanager
def using_target(target: Target) -> Iterator[None]:
    """Plan and compile for another target that the host can run. For tests and tuning."""
    _overrides.append(target)
    try:
        yield
    finally:
        _overrides.pop()
