"""Compute kernels behind one interface: a PyTorch reference, a numba backend for CPUs and a Triton one for GPUs."""
