"""Four fitted models: by a factorisation, a loop, a gradient and a Krylov solver."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

import contractile as ct
from benchmarks.analyses.analysis import Analysis, Way
from benchmarks.programs.job import in_blocks, spans


class Regression(Analysis):
    """Solves least squares in 100 columns, whose condition number of 10^8 is too much
    for the normal equations."""

    name, peer_name = "regression", "a threaded block QR"
    usual_rows, columns, tolerance = 1_500_000, 100, 1e-5

    def write(self, rng: np.random.Generator) -> None:
        n = self.columns
        rotation = np.linalg.qr(rng.standard_normal((n, n))).Q
        mixing = np.geomspace(1, 1e-8, n)[:, None] * rotation
        x = self.write_rows(
            "x.npy", n, "f8", lambda rows: rng.standard_normal((rows, n)) @ mixing
        )
        noise = 1e-9 * rng.standard_normal(self.rows)
        np.save(self.folder / "y.npy", x @ rng.uniform(1, 2, n) + noise)

    def ours(self) -> np.ndarray:
        x, y = ct.open(self.folder / "x.npy"), ct.open(self.folder / "y.npy")
        return ct.compute(np.linalg.lstsq(x, y)[0])

    def peers(self) -> Sequence[Way]:
        def by_blocks() -> np.ndarray:  # It is several times as fast as NumPy's lstsq.
            x = np.load(self.folder / "x.npy", mmap_mode="r")
            y = np.load(self.folder / "y.npy")

            def triangle(span: slice) -> np.ndarray:
                return np.linalg.qr(np.column_stack([x[span], y[span]]), "r")

            r = np.linalg.qr(np.concatenate(in_blocks(triangle, len(x), 2000)), "r")
            return np.linalg.solve(r[:-1, :-1], r[:-1, -1])

        return [by_blocks]


class Clusters(Analysis):
    """Runs ten rounds of Lloyd's k-means for 200 centres in 64 dimensions."""

    name, peer_name = "clusters", "scikit-learn"
    usual_rows, columns, k, rounds, tolerance = 4_000_000, 64, 200, 10, 2e-3

    def write(self, rng: np.random.Generator) -> None:
        centres = rng.standard_normal((self.k, self.columns), "f4")

        def draw(n: int) -> np.ndarray:
            noise = 2 * rng.standard_normal((n, self.columns), "f4")
            return rng.choice(centres, n) + noise

        self.write_rows("x.npy", self.columns, "f4", draw)
        start = centres + rng.standard_normal(centres.shape, "f4")
        np.save(self.folder / "start.npy", start)

    def ours(self) -> np.ndarray:
        x, centres = ct.open(self.folder / "x.npy"), np.load(self.folder / "start.npy")
        for _ in range(self.rounds):
            labels = ((centres**2).sum(1) - 2 * x @ centres.T).argmin(1)
            centres = ct.compute(ct.group_reduce(x, labels, "mean", size=self.k))
        return centres

    def reference(self) -> np.ndarray:
        """Run the rounds in double precision.

        On a tenth of the rows, the peer's single precision drifts past the tolerance.
        """
        from scipy.sparse import eye_array

        x, one_hot = np.load(self.folder / "x.npy", "r"), eye_array(self.k).tocsr()
        centres = np.load(self.folder / "start.npy").astype(np.float64)

        def sums_and_counts(span: slice) -> np.ndarray:
            totals = np.zeros((self.k, self.columns + 1))
            for part in spans(span.stop, 2000, span.start):
                points = x[part].astype(np.float64)
                labels = ((centres**2).sum(1) - points @ (2 * centres.T)).argmin(1)
                counted = np.column_stack([points, np.ones(len(points))])
                totals += one_hot[labels].T @ counted
            return totals

        for _ in range(self.rounds):
            totals = sum(in_blocks(sums_and_counts, len(x), 100_000))
            centres = totals[:, :-1] / totals[:, -1:]
        return centres

    def peers(self) -> Sequence[Way]:
        from sklearn.cluster import KMeans

        def centres() -> np.ndarray:
            x, start = (np.load(self.folder / name) for name in ("x.npy", "start.npy"))
            rounds = {"n_init": 1, "max_iter": self.rounds, "tol": 0}
            model = KMeans(self.k, init=start, copy_x=False, **rounds).fit(x)
            assert model.n_iter_ == self.rounds, "the peer stopped early"
            return model.cluster_centers_

        return [centres]


class Classifier(Analysis):
    """Fits a softmax regression by SciPy's L-BFGS, from the loss alone."""

    name, peer_name = "classifier", "scikit-learn"
    usual_rows, columns, classes, tolerance = 1_200_000, 200, 10, 2e-2
    imports = ("scipy.optimize",)

    def write(self, rng: np.random.Generator) -> None:
        n = self.columns
        x = self.write_rows(
            "x.npy", n, "f4", lambda rows: rng.standard_normal((rows, n), "f4")
        )
        scores = x @ (rng.standard_normal((n, self.classes), "f4") / 6)
        labels = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
        np.save(self.folder / "y.npy", labels)

    def ours(self) -> np.ndarray:
        from scipy.optimize import minimize

        x, y = ct.open(self.folder / "x.npy"), ct.open(self.folder / "y.npy")

        def loss(w: Any) -> Any:
            scores = x @ w
            top = scores.max(1, keepdims=True)
            log_total = top + np.log(np.exp(scores - top).sum(1, keepdims=True))
            errors = log_total - np.take_along_axis(scores, y[:, None], 1)
            return (errors.sum() + (w**2).sum() / 2) / len(x)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            w = flat.reshape(self.columns, self.classes).astype(np.float32)
            value, gradient = ct.compute(*ct.value_and_grad(loss)(w))
            return float(value), gradient.astype(np.float64).ravel()

        start = np.zeros(self.columns * self.classes)
        as_the_peer = {"gtol": 1e-4, "maxls": 50, "ftol": 1e-14}
        fit = minimize(objective, start, (), "L-BFGS-B", True, options=as_the_peer)
        return fit.x

    def peers(self) -> Sequence[Way]:
        from sklearn.linear_model import LogisticRegression

        def weights() -> np.ndarray:
            x, y = (np.load(self.folder / name) for name in ("x.npy", "y.npy"))
            return LogisticRegression(fit_intercept=False).fit(x, y).coef_.T.ravel()

        return [weights]


class KernelRidge(Analysis):
    """Takes 20 steps of SciPy's conjugate gradients on a Gaussian kernel of points in
    six dimensions, which is never formed."""

    name, peer_name = "kernel_ridge", "a threaded block loop"
    usual_rows, columns, ridge, tolerance = 20_000, 6, 20, 2e-2
    imports = ("scipy.sparse.linalg",)

    def write(self, rng: np.random.Generator) -> None:
        x = rng.standard_normal((self.rows, self.columns), "f4")
        np.save(self.folder / "x.npy", x)
        np.save(self.folder / "y.npy", np.sin(x).sum(1))

    def _solve(self, operator: Any) -> np.ndarray:
        from scipy.sparse.linalg import cg

        return cg(operator, np.load(self.folder / "y.npy"), rtol=0, maxiter=20)[0]

    def ours(self) -> np.ndarray:
        x = ct.open(self.folder / "x.npy")
        kernel = np.exp(-((x[:, None] - x) ** 2).sum(-1) / 2)
        identity = ct.array_api.eye(self.rows, dtype="float32")
        return self._solve(kernel + self.ridge * identity)

    def peers(self) -> Sequence[Way]:
        from scipy.sparse.linalg import LinearOperator

        def by_blocks() -> np.ndarray:
            # With two more columns, one product gives the exponents.
            x = np.load(self.folder / "x.npy")
            halves, ones = -np.square(x).sum(1) / 2, np.ones(len(x), x.dtype)
            left = np.column_stack([x, halves, ones])
            right = np.ascontiguousarray(np.column_stack([x, ones, halves]).T)

            def matvec(v: np.ndarray) -> np.ndarray:
                def part(span: slice) -> np.ndarray:
                    exponents = left[span] @ right
                    return np.exp(exponents, out=exponents) @ v

                parts = pool.map(part, spans(len(x), 32))
                return np.concatenate(list(parts)) + self.ridge * v

            with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
                return self._solve(LinearOperator((len(x),) * 2, matvec, dtype=x.dtype))

        return [by_blocks]
