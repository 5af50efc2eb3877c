"""Zarr arrays."""
