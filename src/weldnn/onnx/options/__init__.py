"""The session options that change a model, or that ask for a copy of it to be written."""
