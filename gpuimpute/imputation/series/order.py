"""The order of rows is in `models/order.py`. Import it from there."""

from gpuimpute.models.order import Order

__all__ = ["NOWHERE", "Order"]

NOWHERE = 2**31  # a distance past the end of any series
