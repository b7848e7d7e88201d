"""The operators of `ai.onnx.ml` in NumPy, with the calling convention of `fallback.own`.

The standard says little about them, and converters write for ONNX Runtime, so they follow it.
"""

from collections.abc import Callable
from typing import Any

from weldnn.onnx.fallback.ml import features, linear, trees

ML_OPERATORS: dict[str, Callable[..., Any]] = {
    "ArrayFeatureExtractor": features.extract,
    "Binarizer": features.binarize,
    "DictVectorizer": features.vectorize_dict,
    "FeatureVectorizer": features.join,
    "Imputer": features.impute,
    "LabelEncoder": features.LabelEncoder,
    "Normalizer": features.normalize,
    "OneHotEncoder": features.one_hot,
    "Scaler": features.rescale,
    "LinearClassifier": linear.linear_classifier,
    "LinearRegressor": linear.linear_regressor,
    "SVMClassifier": linear.svm_classifier,
    "SVMRegressor": linear.svm_regressor,
    "TreeEnsemble": trees.TreeEnsemble,
    "TreeEnsembleClassifier": trees.TreeClassifier,
    "TreeEnsembleRegressor": trees.TreeRegressor,
}
