"""Censored gaps, which are known to lie beyond a limit such as a detection limit.

`model.py` has the model that fills and draws them, and `fitting.py` fits it. `gaps.py` applies it
to the encoded matrix.
"""
