"""The session options that change a model's answers, or ask for a file."""
