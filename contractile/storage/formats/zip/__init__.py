"""Zip archives, which hold ``.npy`` files or a Zarr hierarchy."""
