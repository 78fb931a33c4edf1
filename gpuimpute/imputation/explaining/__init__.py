"""How far each fill can be trusted: an interval, class probabilities, and similar rows.

A fit keeps a sample of its trial (`calibration.py`). When a question is asked, a small forest finds
each cell's donors in that sample (`donors.py`). Their spread gives an interval its shape, and the
trial's errors give it its size (`intervals.py`). `explanation.py` is what users receive.
"""
