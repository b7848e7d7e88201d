"""Small models with ONNX Runtime's own operators."""

from tests.onnx_models import parse


def model_of(body, feeds, outputs="y", opset=12, **weights):
    """Inputs have no declared shape. An output that is not float32 comes with its type."""
    inputs = ", ".join(
        f"{x.dtype.name.replace('float32', 'float')}[] {n}" for n, x in feeds.items()
    )
    results = ", ".join(name if " " in name else f"float[] {name}" for name in outputs.split(","))
    body = body.replace("ms.", "com.microsoft.")
    model = parse(f"({inputs}) => ({results})", body, opset, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def named(order, feeds):
    """A node's inputs in this order, with an empty name for each that is not fed."""
    return ", ".join(name if name in feeds else '""' for name in order.split())
