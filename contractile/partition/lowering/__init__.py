"""From a stage's nodes to its ops, its loop nest and the kernels' recipe."""
