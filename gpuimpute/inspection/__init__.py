"""What is odd about a table, and the rule that answers it."""
