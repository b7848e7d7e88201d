"""The facts that belong beside every figure."""

from importlib.metadata import version

from benchmarks.harness import Options
from benchmarks.harness.ncnn_peer import NCNN
from weldnn.cli.engines import PEERS, installed_peers
from weldnn.cli.profiling.limits import measure_limits
from weldnn.cli.race import own_process
from weldnn.core.system import system
from weldnn.jit.host import active_target


def describe(options: Options) -> dict[str, object]:
    with own_process(options.environment) as process:
        isa = process.submit(active_target).result().isa
        limits = process.submit(measure_limits).result()
    return {
        "processor": system.processor_name(),
        "instruction set": isa,
        "threads": options.threads,
        "FMA peak GFLOP/s": round(limits.gflops),
        "copy GB/s": round(limits.bandwidth, 1),
        **{peer: version(peer) for peer in installed_peers([*PEERS, NCNN])},
    }
