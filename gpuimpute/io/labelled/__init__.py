"""Stata, SPSS and SAS files, whose values may have labels and their own codes for gaps."""
