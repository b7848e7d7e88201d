"""Emitters: each file holds the loop nests of one kind of kernel."""
