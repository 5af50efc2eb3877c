"""NumPy's ``.npy`` files, the members of ``.npz`` archives, and memory maps."""
