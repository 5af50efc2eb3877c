"""The leading components of four kinds of data."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

import contractile as ct
from benchmarks.analyses.analysis import Analysis, Way
from benchmarks.programs.job import spans


def _lengths(scores: np.ndarray) -> np.ndarray:
    """Return the norm of each component's scores, which no choice of signs changes."""
    # It makes no copy of the scores, which would count as the side's memory.
    return np.sqrt(np.einsum("ij,ij->j", scores, scores, dtype=np.float64))


class Pca(Analysis):
    """Standardises 1,500 columns, and finds each row's scores on 20 components."""

    name, peer_name = "pca", "scikit-learn"
    usual_rows, columns, k, tolerance = 250_000, 1500, 20, 1e-3

    def write(self, rng: np.random.Generator) -> None:
        strengths = np.arange(1, 101, dtype=np.float32) ** -0.7
        factors = strengths[:, None] * rng.standard_normal((100, self.columns), "f4")

        def draw(n: int) -> np.ndarray:
            signal = rng.standard_normal((n, 100), "f4") @ factors
            return 50 + signal + rng.standard_normal(signal.shape, "f4")

        self.write_rows("x.npy", self.columns, "f4", draw)

    def ours(self) -> np.ndarray:
        x = ct.open(self.folder / "x.npy")
        u, s, _ = ct.linalg.truncated_svd((x - x.mean(0)) / x.std(0), self.k)
        return _lengths(ct.compute(u * s))

    @property
    def returned_bytes(self) -> int:
        return 4 * self.rows * self.k

    def peers(self) -> Sequence[Way]:
        from sklearn.decomposition import PCA

        def scores(solver: str) -> np.ndarray:
            x = np.load(self.folder / "x.npy")
            x -= x.mean(0, np.float64).astype(x.dtype)
            x /= np.sqrt(np.einsum("ij,ij->j", x, x) / len(x))
            model = PCA(self.k, svd_solver=solver, copy=False, random_state=0)
            return _lengths(model.fit_transform(x))

        return [partial(scores, x) for x in ("covariance_eigh", "randomized")]


class Ancestry(Analysis):
    """Finds six components of 6,000 samples' genotypes, with missing calls.

    The rows that ``scale`` multiplies are the variants.
    """

    name, peer_name = "ancestry", "PLINK 2"
    usual_rows, samples, k, tolerance = 50_000, 6000, 6, 2e-2

    def write(self, rng: np.random.Generator) -> None:
        from bed_reader import to_bed

        drawn, spreads = self.drawn_rows, np.linspace(0.02, 0.05, self.k + 1)[:, None]
        drifts = spreads * rng.standard_normal((len(spreads), drawn))
        frequencies = rng.uniform(0.15, 0.85, drawn) + drifts
        frequencies = frequencies.clip(0.02, 0.98).astype(np.float32)
        calls = np.empty((self.samples, drawn), np.int8)
        for sample, population in enumerate(rng.integers(self.k + 1, size=len(calls))):
            alleles = rng.random((2, drawn), "f4") < frequencies[population]
            calls[sample] = alleles.sum(0)
            calls[sample, rng.random(drawn, "f4") < 0.005] = -127
        to_bed(path := self.folder / "g.bed", calls)
        # After three bytes, the file has one variant after another.
        variants = np.fromfile(path, np.uint8, offset=3).reshape(drawn, -1)
        with open(path, "ab") as file:
            for span in spans(self.rows, drawn, drawn):
                file.write(variants[: span.stop - span.start].data)
        lines = (f"1\tsid{n}\t0\t{n}\tA\tC\n" for n in range(1, self.rows + 1))
        (self.folder / "g.bim").write_text("".join(lines))

    def ours(self) -> np.ndarray:
        g = ct.open(self.folder / "g.bed")
        p = np.nanmean(g, axis=0) / 2
        z = np.nan_to_num((g - 2 * p) / np.sqrt(2 * p * (1 - p)))
        u, s, _ = ct.linalg.truncated_svd(z, self.k)
        return ct.compute(u, s)[1] ** 2 / self.rows

    def peers(self) -> Sequence[Way]:
        def eigenvalues() -> np.ndarray:
            command = ["plink2", "--bfile", "g", "--pca", "approx", str(self.k)]
            command += ["--threads", str(CPU_COUNT), "--memory", "4000", "--out", "pca"]
            subprocess.run(command, cwd=self.folder, check=True, capture_output=True)
            return np.loadtxt(self.folder / "pca.eigenval")

        return [eigenvalues]


class Cells(Analysis):
    """Finds 20 components of the normalised, logged counts of 3,000 genes."""

    name, peer_name = "cells", "Scanpy"
    usual_rows, genes, k, tolerance = 250_000, 3000, 20, 2e-3
    imports = ("h5py", "scipy.sparse")

    def write(self, rng: np.random.Generator) -> None:
        import anndata
        import scipy.sparse

        cell_types = np.exp(0.6 * rng.standard_normal((self.k + 5, self.genes)))
        rates = cell_types * rng.gamma(0.3, 0.6, self.genes)
        blocks = []
        for span in spans(self.rows, 5000):
            length = span.stop - span.start
            if span.start < self.drawn_rows:
                counts = rng.poisson(rng.choice(rates, length))
                blocks.append(scipy.sparse.csr_matrix(counts.astype(np.float32)))
            else:
                block = blocks[span.start % self.drawn_rows // 5000]
                blocks.append(block if length == 5000 else block[:length])
        cells = anndata.AnnData(scipy.sparse.vstack(blocks, "csr"))
        cells.write_h5ad(self.folder / "cells.h5ad")

    def ours(self) -> np.ndarray:
        counts = ct.open(f"{self.folder}/cells.h5ad:X")
        x = np.log1p(counts / counts.sum(1, keepdims=True) * 1e4)
        u, s, _ = ct.linalg.truncated_svd(x - x.mean(0), self.k)
        return _lengths(ct.compute(u * s))

    @property
    def returned_bytes(self) -> int:
        return 4 * self.rows * self.k

    def peers(self) -> Sequence[Way]:
        import scanpy

        def scores() -> np.ndarray:
            cells = scanpy.read_h5ad(self.folder / "cells.h5ad")
            scanpy.pp.normalize_total(cells, target_sum=1e4)
            scanpy.pp.log1p(cells)
            scanpy.pp.pca(cells, self.k)  # Its solver covariance_eigh is much slower.
            return _lengths(cells.obsm["X_pca"])

        return [scores]


class Eofs(Analysis):
    """Finds eight patterns in twelve years of smoothed daily anomalies, a file a year.

    The rows that ``scale`` multiplies are the latitudes.
    """

    name, peer_name = "eofs", "xarray, flox and scikit-learn"
    usual_rows, longitudes, years, k, tolerance = 160, 320, 12, 8, 2e-3
    imports = ("contractile.xarray", "flox.xarray", "h5netcdf", "netCDF4")

    def write(self, rng: np.random.Generator) -> None:
        import xarray as xr

        lat = np.linspace(-79, 79, self.rows)
        lon = np.linspace(0, 360, self.longitudes, endpoint=False)
        strengths = 1 / np.arange(1, 31, dtype=np.float32)
        modes = rng.standard_normal((30, lat.size * lon.size), "f4")
        for year in range(2000, 2000 + self.years):
            time = xr.date_range(f"{year}-01-01", f"{year}-12-31")
            seasons = 285 + 10 * np.sin(np.arange(len(time), dtype=np.float32) / 58)
            field = (strengths * rng.standard_normal((len(time), 30), "f4")) @ modes
            field += seasons[:, None] + rng.standard_normal(field.shape, "f4")
            field = field.reshape(len(time), lat.size, lon.size)
            t = xr.DataArray(field, {"time": time, "lat": lat, "lon": lon}, name="t")
            t.to_netcdf(self.folder / f"t{year}.nc")

    def _anomalies(self, t: Any) -> Any:
        """Make the matrix of days by places, with each place weighted by its area."""
        days = t.groupby("time.dayofyear")
        smooth = (days - days.mean()).rolling(time=5).mean().isel(time=slice(4, None))
        weighted = smooth * np.sqrt(np.cos(np.deg2rad(t.lat))).astype(np.float32)
        return weighted.data.reshape(weighted.sizes["time"], -1)

    def ours(self) -> np.ndarray:
        import contractile.xarray

        t = contractile.xarray.open(f"{self.folder}/t*.nc")
        return ct.compute(*ct.linalg.truncated_svd(self._anomalies(t), self.k))[1]

    def peers(self) -> Sequence[Way]:
        import xarray as xr
        from sklearn.utils.extmath import randomized_svd

        def singular_values() -> np.ndarray:
            with xr.open_mfdataset(f"{self.folder}/t*.nc") as files:
                anomalies = self._anomalies(files.t.load())
            return randomized_svd(anomalies, self.k, random_state=0)[1]

        return [singular_values]
