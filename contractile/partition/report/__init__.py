"""A plan as text and as HTML."""
