"""Whole analyses as users write them, each beside the specialist's tool."""

from benchmarks.analyses.analysis import Analysis
from benchmarks.analyses.components import Ancestry, Cells, Eofs, Pca
from benchmarks.analyses.models import Classifier, Clusters, KernelRidge, Regression

_KINDS = (Pca, Ancestry, Regression, Clusters, Classifier, KernelRidge, Cells, Eofs)
ANALYSES: dict[str, type[Analysis]] = {kind.name: kind for kind in _KINDS}

__all__ = ["ANALYSES", "Analysis"]
