"""Runs one task: reads panels, loops over slices, writes a tile. Imports no Dask."""
