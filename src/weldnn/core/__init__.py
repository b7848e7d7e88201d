"""Plain facts that every other package shares: errors, targets, windows, activations."""
