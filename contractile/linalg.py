"""The linear algebra that NumPy has no name for. The rest is ``np.linalg``'s."""

from contractile.api.linalg.truncated import truncated_svd

__all__ = ["truncated_svd"]
