"""Kernels on NVIDIA GPUs. Imported only when one is loaded."""
