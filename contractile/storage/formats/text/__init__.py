"""Matrices in text files: CSV, TSV and the like."""
