"""The file formats that can be read: one folder each, listed in ``table.py``."""
