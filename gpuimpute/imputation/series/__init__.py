"""What the other rows of a group, and its neighbours in time, say of a cell."""
