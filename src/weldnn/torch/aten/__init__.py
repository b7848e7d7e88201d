"""Translations of ATen's operators. Each takes a `Composer`, then the operator's arguments."""

from weldnn.torch import sync_operators
from weldnn.torch.aten import layers, pointwise, shapes

SYNC_NORM = "weldnn.sync_batch_norm.default"
PRODUCTS = {f"aten.{name}.default" for name in layers.PRODUCTS}
TRANSLATORS = {
    f"aten.{name}": translate
    for module in (layers, pointwise, shapes)
    for name, translate in module.TRANSLATORS.items()
} | {SYNC_NORM: sync_operators.translate}
