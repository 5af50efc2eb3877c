"""bilinear_backward beside PyTorch's backward pass, which is slow and runs once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import contractile as ct
from benchmarks import comparison, limits
from benchmarks.cases import random
from benchmarks.measure import Side, assert_close, ours, race
from benchmarks.options import Options
from benchmarks.report import Row


def rows(options: Options) -> Iterator[Row]:
    batch, n = max(2, round(2048 * options.scale)), 128
    grad, x1, x2 = (random((batch, n), "float32") for _ in range(3))
    weight = random((n, n, n), "float32")
    operands = (grad, x1, x2, weight)
    expected = _gradients(*operands)

    def check(gradients: tuple[np.ndarray, ...]) -> None:
        for pair in zip(gradients, expected, strict=True):
            assert_close(*pair)

    sides = [ours(lambda: ct.compute(*ct.bilinear_backward(*operands)), options)]
    if "torch" in options.peers:
        sides.append(_torch(*operands))
    timings = race(sides, check, options.rounds)
    seconds = timings["contractile"].seconds
    row = {"name": "bilinear_backward", **comparison.seconds(timings)}
    if "torch" in timings:
        row["times as fast"] = timings["torch"].seconds / seconds
    # The least arithmetic: both input gradients can share grad times weight.
    share = limits.share(2 * 2 * batch * n**3, weight.nbytes, "float32", seconds)
    yield row | share | comparison.peaks(timings)


def _gradients(grad, x1, x2, weight) -> tuple[np.ndarray, ...]:
    shared = np.tensordot(grad, weight, 1)
    return (
        np.einsum("bij,bj->bi", shared, x2),
        np.einsum("bij,bi->bj", shared, x1),
        np.tensordot(grad.T, x1[:, :, None] * x2[:, None, :], 1),
        grad.sum(axis=0),
    )


def _torch(grad, x1, x2, weight) -> Side:
    import torch

    bias = np.zeros(len(weight), weight.dtype)
    leaves = [torch.from_numpy(a).requires_grad_() for a in (x1, x2, weight, bias)]
    forward = torch.nn.functional.bilinear(*leaves)

    def backward() -> tuple[np.ndarray, ...]:
        gradients = torch.autograd.grad(forward, leaves, torch.from_numpy(grad))
        return tuple(gradient.numpy() for gradient in gradients)

    return Side("torch", backward, once=True)
