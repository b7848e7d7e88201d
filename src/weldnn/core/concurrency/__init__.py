"""Locks, caches and imports that stay consistent under threads, forks and interrupts."""
