"""Find what is odd about a table, and draft the rule that answers it."""
