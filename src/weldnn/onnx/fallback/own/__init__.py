"""Operators written in NumPy, for forms that neither a translation nor `onnx.reference` serves.

Each takes the node's inputs, and its attributes by keyword. A class takes the attributes once, and
is then called with the inputs.
"""

from collections.abc import Callable
from typing import Any

from weldnn.onnx.fallback.own import conversions, numeric, text, training

OWN_OPERATORS: dict[str, Callable[..., Any]] = {
    "BitCast": conversions.bit_cast,
    "Cast": conversions.cast,
    "CastLike": conversions.cast_like,
    "DequantizeLinear": conversions.dequantize,
    "ImageDecoder": conversions.decode_image,
    "QLinearMatMul": conversions.quantized_matmul,
    "QuantizeLinear": conversions.quantize,
    "Col2Im": numeric.columns_to_image,
    "ConstantOfShape": numeric.constant_of_shape,
    "DFT": numeric.dft,
    "Dropout": numeric.Dropout,
    "FlexAttention": numeric.flex_attention,
    "Gemm": numeric.gemm,
    "MatMul": numeric.matmul,
    "MeanVarianceNormalization": numeric.mean_variance_norm,
    "STFT": numeric.stft,
    "RegexFullMatch": text.RegexFullMatch,
    "StringConcat": text.concat,
    "StringNormalizer": text.normalize,
    "StringSplit": text.split,
    "TfIdfVectorizer": text.TfIdfVectorizer,
    "Adagrad": training.adagrad,
    "Adam": training.adam,
    "Momentum": training.momentum,
    "NegativeLogLikelihoodLoss": training.likelihood_loss,
    "SoftmaxCrossEntropyLoss": training.cross_entropy_loss,
}
