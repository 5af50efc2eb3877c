"""Dense linear algebra as nodes: LAPACK on whole matrices, and QR of tall ones."""
