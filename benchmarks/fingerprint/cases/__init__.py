"""What is planned. Another commit's weldnn runs this too, so it keeps to public names."""

from collections.abc import Iterator, Sequence

from benchmarks.fingerprint.cases import calls, models, modules
from benchmarks.fingerprint.cases.case import Case


def all_cases(networks: Sequence[str] = ()) -> Iterator[Case]:
    """The small cases, and then these of the benchmark's networks."""
    for group in (calls, models, modules):
        yield from group.cases()
    for name in networks:
        yield models.network_case(name)
        yield modules.network_case(name)
