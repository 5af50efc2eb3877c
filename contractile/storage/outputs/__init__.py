"""How a result is staged, written and published."""
