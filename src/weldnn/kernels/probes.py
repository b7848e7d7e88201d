"""Kernels that measure the machine's peak rates."""

from weldnn.jit import Kernel, View, fma
from weldnn.runtime import kernel


@kernel
def multiply_add(k: Kernel, sums: View, factor: float, repeats: int, *, chains: int) -> None:
    """An item adds `repeats` squares of `factor` to its row of `chains` independent vectors."""
    for (row,) in k.work(sums.shape[0]):
        totals = [k.var(sums[row, chain * k.lanes].load()) for chain in range(chains)]
        for _ in k.loop(repeats):
            for total in totals:
                total.value = fma(factor, factor, total.value)
        for chain, total in enumerate(totals):
            sums[row, chain * k.lanes].store(total.value)
