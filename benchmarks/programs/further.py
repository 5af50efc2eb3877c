"""More jobs of the same kind, which show whether the seven's gains are general."""

from __future__ import annotations

from functools import reduce
from itertools import permutations, product
from operator import add
from typing import ClassVar

import numpy as np

import contractile as ct
from benchmarks.programs.job import Job, in_blocks, spans, times_transpose


class Further(Job):
    group = "further"


class Gaussian(Further):
    """A Gaussian kernel between two sets of points, times a matrix."""

    lengths: ClassVar = {
        "x": ((20_000.0, 32), "float32"),
        "y": ((30_000, 32), "float32"),
        "weights": ((30_000, 16), "float32"),
    }

    def program(self, x, y, weights):
        distances = (x**2).sum(1)[:, None] + (y**2).sum(1) - 2 * ct.matmul(x, y.T)
        return ct.matmul(np.exp(-distances / 64), weights)

    def loop(self, x, y, weights):
        norms = (y**2).sum(1) / 64

        def work(rows):
            block, own = x[rows] / 32, (x[rows] ** 2).sum(1)[:, None] / 64
            total = 0
            for part in spans(len(y), 1024):
                kernel = block @ y[part].T
                kernel -= own
                kernel -= norms[part]
                total += np.exp(kernel, out=kernel) @ weights[part]
            return total

        return np.concatenate(in_blocks(work, len(x), 250))

    def products(self, x, y, weights):
        def work(rows):
            for part in spans(len(y), 1024):
                x[rows] @ y[part].T @ weights[part]

        in_blocks(work, len(x), 250)


class Pairs(Further):
    """The pairs whose score is over a threshold: about one in 10^5."""

    # In single precision, the order of a sum would decide a few of the pairs.
    lengths: ClassVar = {
        "x": ((15_000.0, 64), "float64"),
        "y": ((30_000, 64), "float64"),
    }
    threshold = 36

    def program(self, x, y):
        return np.argwhere(ct.matmul(x, y.T) > self.threshold)

    def loop(self, x, y):
        def work(rows):
            found = []
            for part in spans(len(y), 512):
                over = x[rows] @ y[part].T > self.threshold
                i, j = np.divmod(np.flatnonzero(over), over.shape[1])
                found.append((i + rows.start) * len(y) + j + part.start)
            return np.sort(np.concatenate(found))

        flat = np.concatenate(in_blocks(work, len(x), 250))
        return np.stack(np.divmod(flat, len(y)), axis=1)

    def products(self, x, y):
        times_transpose(x, y, 250, 512)


class Logsumexp(Further):
    """The normaliser of a softmax over many classes."""

    lengths: ClassVar = {
        "x": ((16_000.0, 64), "float32"),
        "classes": ((40_000, 64), "float32"),
    }

    def program(self, x, classes):
        scores = ct.matmul(x, classes.T)
        top = scores.max(1)
        return top + np.log(np.exp(scores - top[:, None]).sum(1))

    def loop(self, x, classes):
        def work(rows):
            parts = []
            for part in spans(len(classes), 1024):
                scores = classes[part] @ x[rows].T
                top = scores.max(0)
                scores -= top
                parts.append(top + np.log(np.exp(scores, out=scores).sum(0)))
            return np.logaddexp.reduce(parts)

        return np.concatenate(in_blocks(work, len(x), 256))

    def products(self, x, classes):
        times_transpose(x, classes, 256, 1024)


class Correlation(Further):
    """The correlations between the columns of a tall table."""

    lengths: ClassVar = {"table": ((150_000.0, 1000), "float32")}

    def program(self, table):
        z = (table - table.mean(0)) / table.std(0)
        return ct.matmul(z.T, z) / len(table)

    def loop(self, table):
        mean = sum(in_blocks(lambda x: table[x].sum(0), len(table), 2000)) / len(table)

        def work(rows):
            total = 0
            for part in spans(rows.stop, 2000, rows.start):
                centred = table[part] - mean
                total += centred.T @ centred
            return total

        moments = sum(in_blocks(work, len(table), 18_750))
        spread = np.sqrt(np.diag(moments))
        return moments / spread / spread[:, None]

    def products(self, table):
        def work(rows):
            for part in spans(rows.stop, 2000, rows.start):
                table[part].T @ table[part]

        in_blocks(work, len(table), 18_750)


class Triples(Further):
    """A triples energy: six permutations of an o^3 v^3 product, squared and summed."""

    memory = 200 * 10**6
    lengths: ClassVar = {
        "integrals": ((10.0, 60, 60, 60), "float64"),
        "amplitudes": ((10.0, 10.0, 60, 60), "float64"),
        "occupied": ((10.0,), "float64"),
        "virtual": ((60,), "float64"),
    }
    orders = tuple(permutations(range(3)))

    def arrays(self, size=1):
        return super().arrays(size ** (1 / 3))  # The rows are triples of orbitals.

    def program(self, integrals, amplitudes, occupied, virtual):
        w = ct.einsum("iabe,jkce->ijkabc", integrals, amplitudes)
        terms = (w.transpose(*x, *(3 + n for n in x)) for x in self.orders)
        holes, particles = _sums_of_three(occupied), _sums_of_three(virtual)
        gaps = holes[:, :, :, None, None, None] - particles - 30
        return (reduce(add, terms) ** 2 / gaps).sum()

    def loop(self, integrals, amplitudes, occupied, virtual):
        particles = _sums_of_three(virtual) + 30

        def work(one):
            energy = 0.0
            total, term = np.empty((2, *particles.shape))
            for rest in product(range(len(occupied)), repeat=2):
                triple = [one.start, *rest]
                _term(integrals, amplitudes, triple, total)
                for order in self.orders[1:]:
                    permuted = [triple[order.index(n)] for n in range(3)]
                    total += _term(integrals, amplitudes, permuted, term).transpose(
                        order
                    )
                np.subtract(occupied[triple].sum(), particles, out=term)
                energy += np.vdot(total, np.divide(total, term, out=term))
            return energy

        return sum(in_blocks(work, len(occupied), 1))

    def products(self, integrals, amplitudes, occupied, virtual):
        def work(one):
            room = np.empty(integrals.shape[1:])
            for j, k, _ in product(*[range(len(occupied))] * 2, self.orders):
                _term(integrals, amplitudes, [one.start, j, k], room)

        in_blocks(work, len(occupied), 1)


def _sums_of_three(energies):
    return energies[:, None, None] + energies[:, None] + energies


def _term(integrals, amplitudes, triple, out):
    (i, j, k), v = triple, len(out)
    np.matmul(integrals[i].reshape(-1, v), amplitudes[j, k].T, out=out.reshape(-1, v))
    return out


JOBS = [Gaussian(), Pairs(), Logsumexp(), Correlation(), Triples()]
