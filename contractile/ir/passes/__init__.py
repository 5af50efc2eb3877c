"""Rewrites of a program into an equal one that plans better."""
