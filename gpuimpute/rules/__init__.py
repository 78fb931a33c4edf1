"""What a fill may be: rules as they are written, bound to a table, and enforced on its fills."""
