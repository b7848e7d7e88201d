"""Convolutions and weight gradients by Winograd's minimal filtering algorithm."""
