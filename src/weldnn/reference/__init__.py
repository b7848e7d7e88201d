"""Float64 NumPy definitions that read as the specification. No fast path falls back on them."""
