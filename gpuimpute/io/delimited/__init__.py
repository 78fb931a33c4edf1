"""CSV files: split into records, typed from their cells, and written back as typed."""
