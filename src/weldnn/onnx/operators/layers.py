"""Dense layers and norms."""

from weldnn.core.errors import ModelError
from weldnn.core.window import make_window
from weldnn.graph.ir import Value
from weldnn.graph.ops.conv import Conv
from weldnn.graph.ops.elementwise import BatchNorm
from weldnn.graph.ops.movement import Transpose
from weldnn.onnx.operators.registry import Scope, translates


@translates("Gemm")
def gemm(
    g: Scope,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ModelError(f"A and B must be matrices, got shapes {a.shape} and {b.shape}")
    x = g.add(Transpose((1, 0)), a) if transA else a
    weight = b if transB else g.add(Transpose((1, 0)), b)
    y = g.add(Conv(make_window((), ())), x, weight)
    if alpha != 1:
        y = g.apply("multiply", y, g.number(alpha))
    if c and beta:
        y = g.apply("add", y, c if beta == 1 else g.apply("multiply", c, g.number(beta)))
    return y


@translates("BatchNormalization", training_mode=[0], spatial=[1])
def batch_norm(
    g: Scope,
    x: Value,
    *vectors: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Value:
    return g.add(BatchNorm(epsilon), x, *vectors)
