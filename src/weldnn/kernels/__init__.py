"""Kernels by family. Each file has a loop nest, and the schedule that cuts it into work items."""
