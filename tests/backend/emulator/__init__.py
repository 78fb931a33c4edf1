"""Runs the package's CUDA sources and launchers on the CPU. See docs/kernels.md."""
