"""The order in which a contraction of many operands is done pairwise."""
