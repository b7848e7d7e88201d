"""Sorts operations topologically, and reports cycles and missing or repeated tensors."""

from graphlib import CycleError, TopologicalSorter

from weldnn.core.errors import ModelError
from weldnn.onnx.network import Operation


def in_order(operations: list[Operation], given: set[str], outputs: list[str]) -> list[Operation]:
    """Return the operations that the outputs need, sorted, and set their `used_outputs`.

    The file's order is kept if it is valid.
    """
    producers: dict[str, Operation] = {}
    for operation in operations:
        for name in filter(None, operation.outputs):
            if name in producers or name in given:
                raise ModelError(f"{operation} writes {name!r}, which already has a value")
            producers[name] = operation
    sources: dict[Operation, list[Operation]] = {}
    wanted: list[tuple[object, str]] = [("the graph's output", name) for name in outputs]
    while wanted:
        reader, name = wanted.pop()
        if name in given:
            continue
        if name not in producers:
            raise ModelError(f"{reader} needs {name!r}, which is no input, weight or node's output")
        producer = producers[name]
        producer.used_outputs = max(producer.used_outputs, producer.outputs.index(name) + 1)
        if producer not in sources:
            sources[producer] = [producers[read] for read in producer.reads if read in producers]
            wanted += [(producer, read) for read in producer.reads]
    place = {operation: i for i, operation in enumerate(operations)}
    if all(place[source] < place[reader] for reader in sources for source in sources[reader]):
        return sorted(sources, key=place.__getitem__)
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise ModelError(f"the graph has a cycle through {error.args[1][0]}") from None
