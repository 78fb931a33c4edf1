"""The primitives on CuPy arrays, with the hot loops in CUDA C++. `cpu/` has the same files."""
