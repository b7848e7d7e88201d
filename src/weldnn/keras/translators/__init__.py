"""For each kind of Keras layer or operation, the function that adds it to a graph."""

from weldnn.keras.translators import activations, layers, norms, pointwise, shapes
from weldnn.keras.translators.translator import Translators

TRANSLATORS: Translators = {
    **activations.TRANSLATORS,
    **layers.TRANSLATORS,
    **norms.TRANSLATORS,
    **pointwise.TRANSLATORS,
    **shapes.TRANSLATORS,
}
"""By exact class, since a subclass may compute anything."""
