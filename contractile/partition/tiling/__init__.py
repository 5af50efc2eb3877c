"""The search for a stage's tiles, panels and slices."""
