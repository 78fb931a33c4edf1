"""The primitives on NumPy arrays, with the hot loops in Numba. `cuda/` has the same files."""
