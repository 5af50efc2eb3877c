"""NetCDF files, and variables that other libraries have opened."""
