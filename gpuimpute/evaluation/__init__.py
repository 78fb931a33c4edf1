"""Resampling plans, and the estimates of accuracy made from them."""
