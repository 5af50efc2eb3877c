"""Runs SciPy and scikit-learn on a file four times the budget, beside NumPy arrays.

It needs a process of its own, since SciPy reads SCIPY_ARRAY_API when it is imported.
Its arguments are a path for the file, and the names of the calls: by default, all.
"""

import sys

import numpy as np
import scipy.special  # Imported before contractile, and scikit-learn after it.
import scipy.stats

# isort: split
from budgeted import check_call

# isort: split
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity, rbf_kernel
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.utils.extmath import randomized_svd

BUDGET = 28_000_000
ROWS, COLUMNS = 560_000, 25


def ridge(x):
    return Ridge(solver="svd").fit(x, x @ np.arange(COLUMNS)).coef_


def randomized(x):
    options = {"n_iter": 1, "n_oversamples": 2, "power_iteration_normalizer": "QR"}
    return randomized_svd(x, 2, random_state=0, **options)[1:]


# Each call, and the most passes that it may take. Scratch storage counts too.
CALLS = {
    "softmax": (lambda x: scipy.special.softmax(x, axis=1).max(0), 1),
    "logsumexp": (lambda x: scipy.special.logsumexp(x, axis=1), 1),
    "zscore": (lambda x: scipy.stats.zscore(x).max(0), 3),
    "StandardScaler": (lambda x: StandardScaler().fit_transform(x).max(0), 9),
    "MinMaxScaler": (lambda x: MinMaxScaler().fit_transform(x).mean(0), 5),
    "rbf_kernel": (lambda x: rbf_kernel(x, x[:3]), 1),
    "cosine_similarity": (lambda x: cosine_similarity(x, x[:3]), 1),
    "PCA": (lambda x: PCA(2).fit_transform(x), 3),
    "Ridge": (ridge, 8),
    "randomized_svd": (randomized, 6),
}

if __name__ == "__main__":
    values = np.random.default_rng(0).random((ROWS, COLUMNS))
    assert values.nbytes == 4 * BUDGET
    values *= 0.8 ** np.arange(COLUMNS)
    np.save(path := sys.argv[1], values)
    with sklearn.config_context(array_api_dispatch=True, assume_finite=True):
        for call, passes in map(CALLS.get, sys.argv[2:] or CALLS):
            check_call(call, path, passes=passes, budget=BUDGET, rtol=1e-7)
