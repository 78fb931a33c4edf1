"""Kinds of column that a plain number or category would get wrong.

A column with a `period` (`circle.py`) and a `one_of` set (`one_of.py`) are encoded as further
columns of the matrix, which every model fills like any other, and are decoded from those. The rules
`monotone` and `max_gap` (`runs.py`) act on the runs of gaps in a series.
"""
