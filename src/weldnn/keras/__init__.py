"""weldnn in Keras 3: `accelerate(model)` runs a model's layers on weldnn, on any back end."""

from weldnn.keras.accelerator import accelerate
from weldnn.keras.report import Explanation, explain

__all__ = ["Explanation", "accelerate", "explain"]
