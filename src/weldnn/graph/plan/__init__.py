"""Turns a graph into a plan."""
