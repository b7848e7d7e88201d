"""Finds what differs between two records."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial

from benchmarks.fingerprint.targets import TARGETS
from weldnn.jit.backend import assembly_of_listing


def differences(old: dict, new: dict) -> Iterator[str]:
    """A line for each plan that differs. Kernels are compiled only where their texts differ."""
    listings = old["listings"] | new["listings"]

    @cache
    def machine_code(target: str, key: str) -> str:
        return assembly_of_listing(listings[key], TARGETS[target])

    for name, after in new["plans"].items():
        before, code_of = old["plans"][name], partial(machine_code, after["target"])
        findings = [*_of_steps(before["steps"], after["steps"], code_of)]
        for kind in ("guards", "constants"):
            was, now = {*before[kind]}, {*after[kind]}
            if was != now:
                findings.append(f"{kind} ({len(was - now)} gone, {len(now - was)} new)")
        if findings:
            yield f"{name}: {', '.join(findings)}"


def _of_steps(before: list[dict], after: list[dict], code_of: Callable) -> Iterator[str]:
    """Steps are matched in any order, so that one more or one moved is one finding."""
    unmatched = _without_matches(before, after, lambda step: (step["code"], step["arguments"]))
    in_both = {step["arguments"] for step in unmatched[0]} & {s["arguments"] for s in unmatched[1]}

    def compiled(step: dict) -> tuple[str, str]:
        code = code_of(step["code"]) if step["arguments"] in in_both else step["code"]
        return code, step["arguments"]

    gone, added = _without_matches(*unmatched, compiled)
    if not (gone or added):
        orders = ([(s["arguments"], s["buffers"]) for s in steps] for steps in (before, after))
        pairs = ((a["code"], b["code"]) for a, b in zip(before, after, strict=True))
        if next(orders) != next(orders) or any(
            a != b and code_of(a) != code_of(b) for a, b in pairs
        ):
            yield "the same steps, in another order or on other buffers"
        return
    findings = Counter()
    for step in added:
        name = _name(step)
        if alike := [other for other in gone if _name(other) == name]:
            twin = next((s for s in alike if s["arguments"] == step["arguments"]), alike[0])
            gone.remove(twin)
            part = "code" if twin["arguments"] == step["arguments"] else "arguments"
            findings[f"the {part} of {name}"] += 1
        else:
            findings[f"more of {name}"] += 1
    findings.update(f"fewer of {_name(step)}" for step in gone)
    yield from (f"{finding} ({count})" for finding, count in findings.items())


def _without_matches(before: list[dict], after: list[dict], key: Callable) -> list[list[dict]]:
    """Each list without the steps that have an equal of their own in the other."""
    rests = []
    for steps, others in (before, after), (after, before):
        available = Counter(map(key, others))
        rests.append([])
        for step in steps:
            available[key(step)] -= 1
            if available[key(step)] < 0:
                rests[-1].append(step)
    return rests


def _name(step: dict) -> str:
    return step["kernel"].rpartition(".")[2]
