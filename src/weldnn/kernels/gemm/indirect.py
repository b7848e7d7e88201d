"""Direct convolution as a batched matrix product, whose rows may be gathered from a window.

It also serves 1×1 convolutions, dense layers and Winograd's product, which have no window.
"""

import math
from operator import itemgetter

from weldnn.core.epilogue import Epilogue
from weldnn.jit import Kernel, View
from weldnn.kernels.common.windows import Sliding
from weldnn.kernels.gemm.loops import ADD, DST, FIRST_TAP, Block, Blocking, Tiling
from weldnn.kernels.gemm.pairing import PairedProduct, Pairing
from weldnn.kernels.gemm.product import Product
from weldnn.kernels.gemm.strips import Skipping, Strip, StripTiling
from weldnn.runtime import kernel


@kernel
def convolve(
    k: Kernel,
    src: View,
    weights: View,
    epilogue: Epilogue[View],
    dst: View,
    blocking: Blocking,
    partial: View | None,
    sliding: Sliding | None,
    table: View | None,
    skipping: Skipping | None,
    pairing: Pairing | None,
    *,
    kernel_size: tuple[int, ...],
    tiling: Tiling,
    strip_tiling: StripTiling | None,
) -> None:
    """An item is (*batch, block, group, panel), or with `skipping` has a strip of panels.

    src, add, dst: [*batch, *spatial, group, channel], with one spatial axis if no window slides
    weights:       [*batch, group, panel, tap, channel, width]
    bias:          [*batch, group, channel]
    partial:       [pixel in block, item's width]: the sums between chunks, if there are several
    table:         [pixel in block, 2 + tap]: the indirection buffer, if a window slides
    """
    *batches, groups, panels, _, _, _ = weights.shape
    taps, in_item = math.prod(kernel_size), strip_tiling.strips.panels if strip_tiling else 1
    weights = weights.with_rows_of(tiling.panels.width)
    table, has_begun, nonzeros = table and table.with_rows_of(FIRST_TAP + taps), k.var(0), k.var(0)
    parts = (panels + (in_item - 1)) // in_item
    for *batch, number, group, part in k.work(*batches, blocking.blocks, groups, parts):
        source, images = src[*batch], [(ADD, epilogue.add), (DST, dst)]
        outputs = {column: image[*batch] for column, image in images if image}
        block = Block(k, source, outputs, table, blocking, tiling, sliding)
        block.select(number)
        if sliding:
            with k.when(has_begun.value.equals(0) | (group | part).equals(0)):
                block.fill_table(sliding, kernel_size)
        own_epilogue = epilogue.with_vectors(itemgetter((*batch, group)))
        operands = k, block, group, taps, weights[*batch, group], own_epilogue, partial
        product = Product(*operands)
        if pairing:
            paired = PairedProduct(*operands, pairing)
            with k.when(has_begun.value.equals(0) & ~pairing.resumes | part.equals(0)):
                paired.stage(part)
            paired.multiply_panel(part)
        elif skipping and strip_tiling:
            own = skipping._replace(checks=skipping.checks[*batch, group])
            strip = Strip(product, own, strip_tiling, part)
            with k.when(has_begun.value.equals(0) | part.equals(0)):
                nonzeros.value = strip.sampled_nonzeros()
            strip.multiply(nonzeros.value)
        else:
            product.multiply_panel(part)
        has_begun.value = 1
