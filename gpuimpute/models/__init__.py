"""Binning, forests and the other models that run on a backend."""
