"""Dense linear algebra as nodes: LAPACK on whole matrices, and QR of tall ones."""

ITERATIVE_CALLS = (
    "ct.linalg.truncated_svd and SciPy's cg, lsqr and eigsh take a matrix that is "
    "large both ways"
)
