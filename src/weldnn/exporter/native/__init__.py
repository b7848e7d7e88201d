"""The functions of an exported object, written in the kernel language around `run_phase`."""
