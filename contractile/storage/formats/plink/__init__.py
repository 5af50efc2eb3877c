"""PLINK's genotype files."""
