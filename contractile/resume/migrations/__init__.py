"""Resuming jobs whose records have an earlier format."""
