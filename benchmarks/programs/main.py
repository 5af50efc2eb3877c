"""The seven programs whose mean is published."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

import contractile as ct
from benchmarks.programs.job import Job, in_blocks, spans, times_transpose


class Terms(Job):
    """Three products, scaled and added."""

    lengths: ClassVar = {
        x: ((4000.0 if x in "acf" else 4000, 800), "float64") for x in "abcdef"
    }

    def program(self, a, b, c, d, e, f):
        third = ct.einsum("jk,ik->ij", e, f)
        return 0.5 * ct.matmul(a, b.T) - ct.matmul(c, d.T) + third / 3

    def loop(self, a, b, c, d, e, f):
        result = np.empty((len(a), len(b)))

        def work(rows):
            block = np.matmul(0.5 * a[rows], b.T, out=result[rows])
            block -= c[rows] @ d.T
            block += (f[rows] / 3) @ e.T

        in_blocks(work, len(a), 500)
        return result

    def products(self, a, b, c, d, e, f):
        for left, right in ((a, b), (c, d), (f, e)):
            times_transpose(left, right, 500, len(right))


class Mp2(Job):
    """A density-fitted MP2 energy, whose integrals are far above the budget."""

    lengths: ClassVar = {
        "factors": ((40.0, 400, 200), "float64"),
        "occupied": ((40.0,), "float64"),
        "virtual": ((400,), "float64"),
    }

    def program(self, factors, occupied, virtual):
        v = ct.einsum("iaq,jbq->iajb", factors, factors)
        gaps = occupied[:, None] - virtual - 10
        numerator = v * (2 * v - v.transpose(0, 3, 2, 1))
        return (numerator / (gaps[:, :, None, None] + gaps)).sum()

    def loop(self, factors, occupied, virtual):
        gaps = occupied[:, None] - virtual - 10

        def work(one):
            left, gap, total = factors[one.start], gaps[one].T, 0.0
            for right, other in zip(factors, gaps, strict=True):
                v = left @ right.T
                total += np.vdot(v / (gap + other), 2 * v - v.T)
            return total

        return sum(in_blocks(work, len(factors), 1))

    def products(self, factors, occupied, virtual):
        rows = factors.reshape(-1, factors.shape[-1])
        times_transpose(rows, rows, len(virtual), len(virtual))


class Neighbours(Job):
    """The ten highest scores of each query."""

    lengths: ClassVar = {
        "queries": ((3000, 128), "float32"),
        "points": ((300_000.0, 128), "float32"),
    }

    def program(self, queries, points):
        return ct.matmul(queries, points.T).topk(10, axis=1)

    def loop(self, queries, points):
        def ten(scores):
            return np.partition(scores, -10)[:, -10:]

        def work(rows):
            block = np.array(queries[rows])
            best = ten(block @ points[:4096].T)
            for part in spans(len(points), 2048, 4096):
                scores = block @ points[part].T
                better = np.flatnonzero(scores.max(1) > best.min(1))
                best[better] = ten(np.hstack([best[better], scores[better]]))
            return np.sort(best)[:, ::-1]

        return np.concatenate(in_blocks(work, len(queries), 500))

    def products(self, queries, points):
        times_transpose(queries, points, 500, 2048)


class Kmeans(Job):
    """Each point's squared distance to the nearest centre."""

    lengths: ClassVar = {
        "points": ((3_000_000.0, 48), "float32"),
        "centres": ((256, 48), "float32"),
    }

    def program(self, points, centres):
        norms = (points**2).sum(1)[:, None] + (centres**2).sum(1)
        return (norms - 2 * ct.matmul(points, centres.T)).min(1)

    def loop(self, points, centres):
        scaled, norms = -2 * np.array(centres), (centres**2).sum(1)[:, None]

        def work(rows):
            block = points[rows]
            distances = scaled @ block.T
            distances += norms
            return distances.min(0) + np.einsum("ij,ij->i", block, block)

        return np.concatenate(in_blocks(work, len(points), 2048))

    def products(self, points, centres):
        times_transpose(points, centres, 2048, len(centres))


class Kinship(Job):
    """A relationship matrix, from standardised genotypes with missing calls."""

    lengths: ClassVar = {"genotypes": ((200_000.0, 1500), "int8")}

    def program(self, genotypes):
        calls = np.where(genotypes < 0, np.float32("nan"), genotypes.astype("float32"))
        mean = np.nanmean(calls, axis=1, keepdims=True)
        z = (calls - mean) / np.nanstd(calls, axis=1, keepdims=True)
        z = np.where(np.isnan(z), np.float32(0), z)
        return ct.matmul(z.T, z) / len(genotypes)

    def loop(self, genotypes):
        def work(rows):
            total = 0
            for part in spans(rows.stop, 2000, rows.start):
                known = genotypes[part] >= 0
                count = known.sum(1, keepdims=True).astype("float32")
                z = np.maximum(genotypes[part], 0).astype("float32")
                z -= z.sum(1, keepdims=True) / count
                z *= known
                z /= np.sqrt(np.einsum("ij,ij->i", z, z)[:, None] / count)
                total += z.T @ z
            return total

        return sum(in_blocks(work, len(genotypes), 25_000)) / len(genotypes)

    def products(self, genotypes):
        z = genotypes[:2000].astype("float32")

        def work(rows):
            room = np.empty((z.shape[1],) * 2, z.dtype)
            for part in spans(rows.stop, 2000, rows.start):
                block = z[: part.stop - part.start]
                np.matmul(block.T, block, out=room)

        in_blocks(work, len(genotypes), 25_000)


class Perceptron(Job):
    """Two linear layers around a rectifier."""

    lengths: ClassVar = {
        "x": ((1_000_000.0, 64), "float32"),
        "first": ((1024, 64), "float32"),
        "second": ((16, 1024), "float32"),
    }

    def program(self, x, first, second):
        return ct.linear(np.maximum(ct.linear(x, first), 0), second)

    def loop(self, x, first, second):
        def work(rows):
            hidden = x[rows] @ first.T
            return np.maximum(hidden, 0, out=hidden) @ second.T

        return np.concatenate(in_blocks(work, len(x), 1024))

    def products(self, x, first, second):
        in_blocks(lambda rows: len(x[rows] @ first.T @ second.T), len(x), 1024)


class Attention(Job):
    """Softmax attention, with four heads and a long sequence."""

    lengths: ClassVar = {
        x: ((4, 12_000.0 if x == "q" else 12_000, 64), "float32") for x in "qkv"
    }

    def program(self, q, k, v):
        scores = ct.einsum("hqd,hkd->hqk", q, k) / 8
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return ct.matmul(weights / weights.sum(-1, keepdims=True), v)

    def loop(self, q, k, v):
        def head(queries, keys, values):
            weights = (queries / 8) @ keys.T
            weights -= weights.max(1, keepdims=True)
            np.exp(weights, out=weights)
            return weights @ values / weights.sum(1, keepdims=True)

        def work(rows):
            return np.stack(list(map(head, q[:, rows], k, v)))

        return np.concatenate(in_blocks(work, q.shape[1], 250), axis=1)

    def products(self, q, k, v):
        def work(rows):
            for queries, keys, values in zip(q[:, rows], k, v, strict=True):
                queries @ keys.T @ values

        in_blocks(work, q.shape[1], 250)


JOBS = [Terms(), Mp2(), Neighbours(), Kmeans(), Kinship(), Perceptron(), Attention()]
