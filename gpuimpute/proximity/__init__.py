"""From leaves to neighbours, to fills and to matrices."""
