"""Scoring fills on cells whose values are known: the trial, and comparisons of imputers."""
