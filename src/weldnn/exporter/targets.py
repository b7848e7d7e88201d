"""The processor that an export is for, from the words of `--isa` and `--target`."""

import re

from weldnn.core.errors import ArgumentError, check_choice
from weldnn.core.target import AVX2, NEON, TARGETS, Target
from weldnn.jit.host import AMX_FEATURES, NEEDED_FEATURES, active_target, host_targets

_ARCHITECTURES = {"x86_64": AVX2, "amd64": AVX2, "aarch64": NEON, "arm64": NEON}
"""Each with its usual instruction set."""
_EXTENSIONS = {
    "avx512": {"vnni": {"avx512vnni"}, "bf16": {"avx512bf16"}, "amx": AMX_FEATURES},
    "avx2": {"vnni": {"avxvnni"}},
    "neon": {"dotprod": {"dotprod"}, "bf16": {"bf16"}},
    "generic": {},
}
"""The features that each word after a plus stands for."""


def choose_target(isa: str | None, triple: str | None) -> Target:
    """With neither, this machine's. Otherwise the target does not depend on this machine."""
    host = active_target()
    if isa is None and triple is None:
        if "linux" not in host.triple:
            raise ArgumentError("exported objects are for Linux: choose a target, such as x86_64")
        return host
    usual = _usual_target(host.triple.partition("-")[0] if triple is None else triple)
    name, *extensions = str(usual.isa if isa is None else isa).split("+")
    check_choice("isa", name, TARGETS)
    target = TARGETS[name]._replace(triple=usual.triple) if name == "generic" else TARGETS[name]
    if triple is not None and target.triple != usual.triple:
        raise ArgumentError(f"{name} is no instruction set of {triple}")
    if unknown := set(extensions) - _EXTENSIONS[name].keys():
        known = ", ".join(_EXTENSIONS[name]) or "none"
        raise ArgumentError(f"{name} has no extension {min(unknown)!r}; it has {known}")
    features = {feature for word in extensions for feature in _EXTENSIONS[name][word]}
    return target._replace(features=tuple(sorted(features)))


def needed_features(target: Target) -> list[str]:
    """LLVM's names for what a processor must have beyond its architecture's baseline."""
    return sorted({*NEEDED_FEATURES.get(target.isa, ()), *target.features})


def target_name(target: Target) -> str:
    """In the words of the options, such as "x86_64 with avx512+vnni"."""
    words = [word for word, own in _EXTENSIONS[target.isa].items() if own <= {*target.features}]
    return f"{target.triple.partition('-')[0]} with {'+'.join([target.isa, *words])}"


def local_stand_in(target: Target) -> Target:
    """A target that runs here, and whose kernels lay out data as those of `target` do.

    Layouts follow from the vectors' length alone, and LLVM fits vectors to any registers.
    """
    hosts = host_targets()
    host = hosts.get(target.isa) or next(iter(hosts.values()))
    features = tuple(name for name in target.features if name in host.features)
    return target._replace(triple=host.triple, cpu=host.cpu, features=features)


def _usual_target(triple: str) -> Target:
    found = re.fullmatch(r"(\w+)(?:(?:-\w+)?-linux(?:-gnu|-musl)?)?", str(triple))
    if not found or found[1] not in _ARCHITECTURES:
        raise ArgumentError(
            f"target must be x86_64 or aarch64, or its triple for Linux; got {triple!r}"
        )
    return _ARCHITECTURES[found[1]]
