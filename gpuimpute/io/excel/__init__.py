"""Spreadsheets: a sheet is read as a table, and its fills are patched into the workbook."""
