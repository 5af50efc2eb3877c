"""The ways to reduce values. ``base.Reducer`` states what a reducer provides."""

from contractile.ir.reducers.arg_extremes import ArgExtreme, ArgMax, ArgMin
from contractile.ir.reducers.base import Parts, Reducer, State, UfuncReducer
from contractile.ir.reducers.ends import First, Last
from contractile.ir.reducers.extremes import Max, Min
from contractile.ir.reducers.mean import Mean
from contractile.ir.reducers.product import Product
from contractile.ir.reducers.sum import Sum
from contractile.ir.reducers.sum_exp import SumExp
from contractile.ir.reducers.top_k import ArgTopK, TopK
from contractile.ir.reducers.variance import Variance

__all__ = [
    "ArgExtreme",
    "ArgMax",
    "ArgMin",
    "ArgTopK",
    "First",
    "Last",
    "Max",
    "Mean",
    "Min",
    "Parts",
    "Product",
    "Reducer",
    "State",
    "Sum",
    "SumExp",
    "TopK",
    "UfuncReducer",
    "Variance",
]
