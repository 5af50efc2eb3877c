"""A plan as text and as HTML for users, and a stage as text for developers."""
