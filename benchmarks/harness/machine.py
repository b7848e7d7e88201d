"""The facts that belong beside every figure."""

from importlib.metadata import version

from benchmarks.harness import Options
from weldnn.cli.engines import installed_peers


def describe(options: Options) -> dict[str, object]:
    return {"threads": options.threads} | {peer: version(peer) for peer in installed_peers()}
