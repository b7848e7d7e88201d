"""Interpolates images at positions that come from the data."""
