"""Calls of every function that NumPy can dispatch to a lazy array, and a judge of them.

In a call, ``{a|b}`` stands for either spelling. Names in lower case are lazy on our
side, and those in upper case are NumPy arrays on both sides: see ``operands``.
"""

# ruff: noqa: E501  A call is easier to read on one line.

import io
import itertools
import re
import warnings

import dask.array as da
import numpy as np
import scipy.special  # noqa: F401  The calls use it.

import contractile as ct
from contractile.api.array import as_array
from contractile.dask_interop.internals import plain

DTYPES = ["f8", "f4", "f2", "c16", "c8", "i8", "i1", "u1", "?"]
AXIS = "{|, axis=0|, axis=-1}"
KEEP = "{|, keepdims=True}"
ANY = "{x|h|v|t|z|e|s}"

INDEXING = """
t[{0|-1|1:|::-2|None|...|True|False|np.True_|[1, 0]|[]|K[:2] % 3|[[0, 1], [2, 0]]|9}]
t[{0|:|[1, 0]|...|None|True}, {1|1:|[1, 0]|None|...}, {2|::2|[1, 0]|[0]|K.reshape(2, 3)}]
t[0, ..., {[1, 0]|1}, {None|...|0}]; t[:, {0|[1, 0]}, ..., {1|[1, 0]}]
x[{m|M|m[:, 0]|M[:, 0]|k|k - 5|k + 3|k.reshape(2, 3)|k[0]|m[0]|np.nonzero(m)|1.5|x}]
x[{:|0|None|...|k|K|m[:, 0]}, {1|k|m[0]|M[0]|k[0]|k[0]:|::-1}]; x[np.ix_(K[:2], K)]; t[m[:3, :4]]
t[0, :, {k|m[:, 0]}]; z[{()|...|None|True|0|z > 0}]; e[{0|:|[]|e > 0}]
s[{0|-1|:|1:|None|...|s > 1|[0, 1]|::-1|k}]; list(v); len({x|z})
"""
ASSIGNING = """
x[{0|-1|1:|::2|::-3|...|None|[3, 0, 3]|K|k|m|M|m[:, 0]|M[:, 0]|True|9|k + 3}] = VALUE
x[{:|1|1:4|::-2|[1, 0]|...|m[:, 0]}, {2|1::3|::-1|[1, 0]|k|m[0]|M[0]|4:2}] = VALUE
t[{0|:}, :, {[1, 0]|1}] = {7|t[0, :, :2]|t[0, :, :2].T}; x[m] = y[m]; x[m] += 1
x[K] += 1; x[1:] -= x[:-1]; s[{0|:|s > 1}] = 1; z[{()|...}] = 1; e[...] = 1
x {+=|-=|*=|/=|//=|%=|**=|&=|^=|<<=} {2|2.5|1j|y|V|t|x[:1]|y[None]|np.float64(2)|z}
q @= {q|v[:4]|x[:4]}; s {+=|/=} {1|s}; X {+=|*=} {y|v|z}; z += 1; v += {x|u}
""".replace("VALUE", "{7|2.5|-1|300|np.nan|1j|v|V|z|[1]|y[:1]|y[:, :1]|X[:2, :2]}")
OPERATORS = """
{x|s|z|e} {+|-|*|/|//|%|**|<|==|!=|&|>>} {y|2|0.5|V|z|s|[1]|None|np.int8(3)}
{2|V|X|[1]|np.float32(3)} {+|-|/|%|**|>=|^} {x|s}; {-|+|~}{x|s}; abs({x|s})
divmod({x|s|7}, {y|2}); {x|v|X|s} @ {y.T|V|u|s|2}; x * np.matrix(X.T); x + np.matrix(X)
x + np.ma.masked_less(X, 2); x * X.view(Tagged); x @ X.T.view(Tagged)
k * np.timedelta64(2, "s"); {float|int|bool|complex}({z|x}); {2|9} in {x|v}
"""
UFUNCS = """
np.{add|subtract|divide|maximum|power|less}({x|s|X}, {y|2|u|s}{|, dtype="f4"})
np.add(x, {y|2|V}, out={y|X|x|t|v|f|(y,)}{|, where=m|, where=M[0]}{|, casting="unsafe"})
np.add({v|z}, 1, {x|X}); np.add(x, k, casting={"no"|"safe"}); np.exp(x, order="F")
np.add(x, y, signature="dd->d"); np.add(x, y, out=y, where=False); np.exp(X, out=f)
np.{exp|sqrt|sign|isnan|rint|conjugate|modf|frexp}({x|s|z|e}); scipy.special.erf(x)
np.divmod(x, {y|2}); np.modf(x, out=(f, None)); np.{vecdot|matvec}(x, {v|y}); np.vecmat(v, x.T)
np.{add|multiply|maximum|fmin|logical_or}.reduce({x|h|e|z}{|, 1|, None}{|, keepdims=True}{|, initial=2}{|, where=m})
np.{subtract|bitwise_and|bitwise_xor|logical_xor|logaddexp|hypot|gcd|equal}.reduce({x|h|e}{|, 1|, None}{|, keepdims=True}{|, initial=2}{|, where=m})
np.add.reduce(x, {0|1}, {None|"c16"}, out={u|V|None})
np.{add|maximum}.{reduce|accumulate}(x{|, axis=1}{|, dtype="f8"})
np.{add|multiply}.outer({x|z|s|2}, {v|V}{|, dtype="f4"})
np.matmul(x, {y.T|V}{|, dtype="f4"|, out=f[:, :5]|, out=X[:, :5]|, axes=[(1, 0), (1, 0), (0, 1)]})
"""
METHODS = f"""
{ANY}.{{sum|prod|mean|var|std|min|max|argmin|argmax|any|all|cumsum|cumprod}}({{|0|-1}})
x.{{sum|mean|std}}(0, {{None|"f8"}}, {{None|V|u}}); x.{{sum|prod}}(0, None, None, True)
x.max(0, None, True); x.sum(axis=0, out={{u|V}}); x.sum(where=M); x.max(initial=9)
x.var(0, None, None, 1); x.dot(v, out={{y[:, 0].copy()|None}}); x.clip({{1|None}}, 3{{|, out=y}})
{{x|t|z|e}}.{{ravel|flatten}}({{|"C"|"F"}}); s.{{ravel|flatten}}(); {ANY}.{{T|mT|real|imag}}; {ANY}.{{conj|copy|squeeze}}()
x.reshape({{-1|3, 10|(2, -1)|7}}{{|, order="F"}}{{|, copy=True}}); x.round({{|1|-1}})
{{x|s}}.astype({{"f4"|"i8"|bool|"U8"}}{{|, copy=False}}{{|, casting="safe"}}); x.trace({{|1}})
x.repeat({{2|K}}{AXIS}); (k % 2).choose([v, u]); {{x|s}}.nonzero(); x.diagonal({{|1}})
t.transpose({{|1, 0, 2|(2, 0, 1)}}); t.swapaxes(0, -1); x.view({{|"u1"}})
"""
PLANNED = f"""
np.choose({{k % 2|K % 2|k}}, [{{v|x|2}}, {{u|V|2.5}}]{{|, mode="clip"}})
np.compress({{m[0]|M[0]|[0, 2]|m[:, 0]}}, {{x|X|v}}{AXIS}); np.extract({{m|M|x|m[0]}}, {{x|X}})
np.ravel_multi_index({{(k, k)|(k, K)|np.stack([k, k])}}, {{(5, 6)|(2, 2)}}{{|, mode="wrap"}}{{|, order="F"}})
np.unravel_index({{k|k[0]|k.reshape(2, 3)|k + 9}}, (2, 3){{|, order="F"}})
np.delete({{x|v}}, {{1|-1|[3, 0, 3]|slice(1, None, 2)|M[0]|k|9}}{AXIS})
np.insert({{x|v}}, {{1|-1|[3, 0]|[1, 1]|slice(1, 3)|9}}, {{7|2.5|u|[1, 2]}}{AXIS})
x[np.ix_({{k|m[:, 0]}}, K)]; np.take_along_axis(x, k[None], {{0|1}}); np.ix_(k, K)
np.put({{x|X|x.T}}, {{k|K|[]|k + 30}}, {{v|2|[1, 2]|y}}{{|, mode="wrap"|, mode="clip"}})
np.place(x, {{m|M}}, {{[1, 2]|v|[]}}); np.put_along_axis(x, {{k[None]|k[:5, None]}}, {{7|v}}, {{0|1}})
np.{{sum|prod|mean|nansum|nanprod|nanmean}}({ANY}{AXIS}{{|, dtype="f8"|, dtype="i8"}}{KEEP})
np.{{var|std|nanvar|nanstd}}({ANY}{AXIS}{{|, dtype="f8"}}{{|, ddof=1}}{KEEP})
np.{{min|max|amin|amax|nanmin|nanmax|any|all|ptp}}({ANY}{AXIS}{KEEP})
np.{{argmin|argmax|nanargmin|nanargmax|count_nonzero}}({ANY}{AXIS}{KEEP})
np.{{sum|mean|max|argmax|any|std}}(x, axis=0, out={{u|V|f[0]|k|x}}); np.sum(t, (0, 2))
np.{{sum|mean|var|any}}(x, where={{m|M}}); np.{{sum|max}}(x, initial=9)
np.var(x, correction=1); np.std(x, 0, mean=y[:1]); np.sum(a=x, axis=None, out=None)
np.trace({{x|t}}{{|, offset=1}}{{|, axis1=1, axis2=0}}{{|, dtype="f8"}})
np.linalg.norm({ANY}{{|, ord=1|, ord=2|, ord=-np.inf|, ord="fro"|, ord="nuc"}}{AXIS}{KEEP})
np.linalg.norm(x, {{1|np.inf}}, {{(0, 1)|(1, 0)}})
np.{{transpose|matrix_transpose|linalg.matrix_transpose|squeeze|fliplr|flipud|copy}}({ANY})
np.transpose(t, axes=(1, 2, 0)); np.swapaxes(t, 0, 2); np.moveaxis(t, {{0|(0, 1)}}, {{2|(2, 0)}})
np.rollaxis(t, 2{{|, start=1}}); np.squeeze(x[:1], axis={{0|1}}); np.flip({ANY}{AXIS})
np.rot90({{x|t|v}}{{|, k=0|, k=2|, k=-1}}{{|, axes=(1, 0)|, axes=(0, -1)}})
np.reshape({ANY}, {{-1|(2, -1)}}{{|, order="F"}}{{|, copy=True}}); np.ravel({ANY}{{|, order="F"}})
np.expand_dims({ANY}, {{0|(0, -1)}}); np.broadcast_to({{v|z|x}}, {{(5, 6)|(2, 5, 6)}}{{|, subok=True}})
np.{{atleast_1d|atleast_2d|atleast_3d}}({ANY}{{|, V}}); np.broadcast_arrays({{x|z|s}}, {{v|V|2}})
np.diagonal({{x|t|v}}{{|, offset=-1}}{{|, axis1=1, axis2=0}}); np.diag({{x|v|t|s}}{{|, k=1|, k=-2}})
np.{{tril|triu}}({{x|t|v|e}}{{|, k=1|, k=-2}})
np.{{concatenate|stack}}([{{x|s|e}}, {{y|X|f|s|np.ma.masked_less(X, 2)}}]{AXIS}{{|, dtype="f4"}})
np.{{concatenate|stack}}(t); np.concatenate([x, V], None); np.stack([v, u], out=y[:2])
np.concatenate([x, y], dtype="i1", casting="unsafe")
np.{{hstack|vstack}}([{{x|v|z|s}}, {{y|V|2}}]{{|, dtype="f4"}}); np.dstack([{{x|v}}, {{y|V}}])
np.append({{x|v|s}}, {{y|V|2.5|[]}}{AXIS})
np.{{split|array_split}}({{x|v|s}}, {{2|4|[1, 3]|[4, 2]|K[:2]|0}}{AXIS})
np.take({{x|X|s}}, {{1|[2, -1]|K.reshape(2, 3)|k|k + 40|M[0]}}{AXIS}{{|, mode="wrap"}})
np.{{nonzero|flatnonzero|argwhere|where}}({ANY}); np.where({{m|M|x|True}}, {{x|2|V|z}}, {{y|0.5|300}})
np.where(s > 1, s, {{0|s|2.5}}); np.where(m, "a", "bc"); np.where(m, np.ma.masked_less(X, 2), 0)
np.clip({{x|h|s|X}}, {{1|None|u|-300}}, {{3|None|2.5|z}}); np.clip(x, {{min=1|max=V|min=u, max=4}})
np.clip(x, 1, 3, {{y|out=y|out=X|dtype="f4"}}); np.clip(x, a_min=1, a_max=3)
np.{{round|around}}({{x|h|s}} / 3{{|, decimals=1|, -1}}); np.{{real|imag|angle}}({ANY})
np.angle(x, deg=True); np.{{fix|i0|sinc|iscomplex|isreal|isneginf|isposinf}}({ANY})
np.nan_to_num({{h|s}}{{|, copy=False}}{{|, nan=2}}{{|, posinf=3, neginf=4}})
np.{{isclose|allclose}}({{h|x|s|X}}, {{h|y|1|z}}{{|, rtol=0.5}}{{|, atol=1}}{{|, equal_nan=True}})
np.interp({{x * 1.5|h * 1.5|v|t|z|e|s}}, {{np.cumsum(k + 1)|np.cumsum(K + 1)}}, {{u|V}}{{|, left=-1}}{{|, right=2.5}})
np.interp({{X|2.5|[0, 9]|k}}, np.cumsum(k + 1), {{u|V * 1j}}, {{None|v[0]|1j|np.array(7)}}, {{None|u[0]}})
np.interp({{x|h|z|e}}, {{[5, 0.5, 2]|np.cumsum(k[:3] + 1) / 3}}, u[:3], 9, period={{7|-5.5|0|z + 6}})
np.interp({{x|e}}, {{[2]|[]|2|y|[1, 2]|[1j]|["a"]}}, {{u[:1]|u[:0]|u|z|y}}{{|, period=4|, left=V}})
np.astype({{x|s}}, {{"f4"|"i8"}}{{|, copy=False}})
np.{{zeros_like|ones_like}}({ANY}{{|, dtype="i1"|, dtype="U2"}}{{|, order="F"}}{{|, shape=(2, 3)}})
np.full_like({ANY}, {{2.5|300|V|z|"7"}}{{|, dtype="f4"}}{{|, order="C"}}{{|, shape=(2, 6)}})
np.empty_like({{x|s}}{{|, dtype="f4"}}{{|, order="C"}}{{|, shape=3}}).{{dtype|ndim}}
np.{{dot|inner|outer|vdot}}({{x|v|z|X|s|2}}, {{y.T|y|u|V|z|s}}); np.dot(x, v, {{|out=}}y[:, 0].copy())
np.tensordot(x, {{y|X|y.T}}{{|, axes=1|, axes=0|, axes=([0], [0])}})
np.einsum({{"ij->i"|"ij->ji"|"ij"|"i...->..."|"ii"}}, x{{|, dtype="c16"}}{{|, optimize=True}})
np.einsum("ij,{{j->i|i->j}}", x, {{v|V}}{{|, casting="unsafe", dtype="f4"|, order="F"}})
np.einsum("ij->j", x, out={{u|V|f[0]}}); np.einsum(x, [0, 1], y, [2, 1]); np.einsum("ii->i", q)
np.{{shape|ndim|size|result_type|iscomplexobj|isrealobj|common_type}}({ANY}); np.size(x, 1)
np.result_type(x, {{2.5|"f4"|k}}); np.can_cast(x, "f4"{{|, casting="same_kind"}})
np.einsum_path("ij,j", x, v{{|, optimize="optimal"}})[0]; np.diag_indices_from({{q|x}})
np.{{tril_indices_from|triu_indices_from}}(x{{|, k=1}})
np.{{shares_memory|may_share_memory}}(x, {{x|y|X|x + 1}}{{|, max_work=None|, max_work=9}})
np.copyto({{x|X|x[1:]}}, {{y|v|2|2.5|300|V|t|[1]}}{{|, casting="unsafe"}}{{|, where=m|, where=M[0]}})
np.putmask({{x|X}}, {{m|M|x}}, {{2|2.5|v|y}})
np.fill_diagonal({{x|x.T|q|t|t[:, :3, :3]|X|v}}, {{0|2.5|v[:5]|[1, 2]|z}}{{|, wrap=True}})
np.diff({ANY}{{|, n=2|, n=0|, n=9}}{AXIS}{{|, prepend=1|, prepend=y}}{{|, append=0.5}})
np.ediff1d({ANY}{{|, to_end=1|, to_begin=[1, 2]}})
np.average({ANY}{AXIS}{{|, weights=y|, weights=V|, weights=0 * y}}{{|, returned=True}}{KEEP})
np.cov({{x|v|h}}{{|, y=y|, y=V}}{{|, rowvar=False}}{{|, bias=True|, ddof=2}}{{|, dtype="f4"}})
np.cov(x{{|, fweights=K + 1|, fweights=K - 1}}{{|, aweights=K + 0.5}})
np.corrcoef({{x|v|h}}{{|, y=y|, y=V}}{{|, rowvar=False}}{{|, dtype="f4"}})
np.isin(np.cumsum(k + 1), [2, 5], assume_unique=True); np.isin(k, K, kind="table")
np.digitize({{x|h|s|z}}, {{[1, 2, 4]|[4, 1]|np.cumsum(k)|[1, 4, 2]}}{{|, right=True}})
np.searchsorted({{np.cumsum(k)|np.cumsum(K)|np.sort(v)}}, {{x|h|2|V|z}}{{|, side="right"}})
np.searchsorted(v, x, sorter=np.argsort(v))
np.select([m, {{x > 2|M|x}}], [x, {{y|2|V}}]{{|, default=2.5|, default=u}})
np.block({{[x, y]|[[x, X], [y, f]]|[v, 2]|[[v], [x]]|x}})
np.meshgrid({{v|x|V}}, k{{|, u}}{{|, sparse=True}}{{|, indexing="ij"}}{{|, copy=False}})
np.pad({{x|v}}, {{1|(0, 2)|((1, 2), (3, 0))|9}}{{|, constant_values=2.5|, constant_values=(1, 2)}})
np.pad({{x|v}}, {{1|(0, 2)|9}}, mode={{"edge"|"reflect"|"symmetric"|"wrap"|"mean"|"maximum"|"linear_ramp"|"median"}})
np.pad(x, 2, "reflect", reflect_type="odd"); np.pad(x, 2, "mean", stat_length={{2|9}})
np.pad(x, 2, "linear_ramp", end_values=(1, 3)); np.average(x * 25, weights=y * 25)
np.repeat({ANY}, {{2|0|1|K|[2]|-1}}{AXIS}); np.roll({ANY}, {{1|-8|0|(1, 2)}}{{|, axis=0|, axis=(0, -1)}})
np.tile({ANY}, {{2|0|1|(2, 1)|(1, 2, 1, 2)}})
np.{{sum|nansum|prod|max|nanmin}}({{h|x|e|z}}{AXIS}, initial={{2|0.5|np.nan}}{{|, where=m|, where=M[0]|, where=False}}{KEEP})
np.{{sum|nanprod|mean|nanmean|any|all|max}}({{h|x|e}}{AXIS}, where={{m|M[0]|m[:, :1]|False|k}}{KEEP})
np.{{var|std|nanvar|nanstd}}({{h|x}}{AXIS}{{|, correction=1|, ddof=3|, ddof=1, correction=1}}{{|, where=m|, where=M[0]}}{KEEP})
np.{{var|nanstd}}(h, 0, mean=np.mean(y, 0, keepdims=True){{|, where=m}}); np.linalg.{{diagonal|trace}}({{t|v}}{{|, offset=1}})
np.linalg.trace(t, dtype="c16"); np.linalg.norm({{t|e}}, {{1|-1|np.inf|-np.inf|-2|"nuc"|3}}, {{(0, 1)|(-1, 0)|0}}{KEEP})
np.linalg.vector_norm({ANY}{{|, axis=0|, axis=(0, -1)}}{KEEP}{{|, ord=0|, ord=1|, ord=np.inf|, ord=-2.5}})
np.linalg.matrix_norm({{x|t|v|e}}{KEEP}{{|, ord=1|, ord=-np.inf|, ord=2}})
np.{{vecdot|linalg.vecdot}}({{x|v|z|X|e}}, {{y|u|V|u[:1]|e}}{{|, axis=0|, axis=-2}}); np.{{vecdot|matvec}}(x, {{v|y}}, dtype="c16")
np.matvec({{x|t|v}}, {{v|t[:, 0]|u[:1]}}); np.vecmat({{v|t[..., 0]|z}}, {{x.T|t|u}}{{|, dtype="c16"}})
np.linalg.{{matmul|outer|tensordot}}({{v|x}}, {{u|y|y.T}}); np.linalg.tensordot(x, y.T, axes=1)
np.kron({ANY}, {{y|V|2|t|e}}); np.linalg.cross({{x[:, :3]|x[:3, :5]}}, {{y[:, 3:]|y[:3, :5].T|V[:3]|y[:, :2]}}{{|, axis=-1|, axis=0}})
np.cross({{x[:, :3]|v[:3]|x[:, :2]}}, {{y[:, 3:]|V[:3]}}{{|, axisc=0|, axis=1}}); np.cross(x[:3], t[..., None], {{0, 0|axisa=0, axisb=0, axisc=1}})
np.linalg.multi_dot([{{x|v|X}}, y.T{{|, x|, x, u|, t|, v}}]); np.linalg.matrix_power({{q|x|np.stack([q, q])}}, {{0|1|2|5|-2|1.5}})
np.column_stack([{{v|x.T|z}}, {{u|V|y.T|2}}]); np.{{hsplit|vsplit|dsplit}}({{t|x|v|z}}, {{[1]|2|3}}); np.unstack({ANY}{AXIS})
np.array_equal({{h|x|z}}, {{h|X|x + 0|v|2}}{{|, equal_nan=True}})
np.linalg.{{eigh|eigvalsh}}(q, UPLO={{"U"|"l"|"X"}}); np.linalg.svd(q, hermitian=True).S; np.linalg.cond(x, p={{2|-2|1}})
np.polyfit({{np.arange(6)|[0, 1, 2, 4, 8, 9.5]|K[:4]}}, {{v|x.T}}, {{0|2|-1}}{{|, rcond=1e-3}}{{|, w=K + 1}})
np.linalg.lstsq({{x|x.T}}, {{u|v|y|y.T}}{{|, rcond=0.1}}); np.linalg.pinv({{x|t|q}}{{|, rcond=0.3|, rtol=0.3|, rtol=None}})
np.linalg.matrix_rank({ANY}{{|, tol=2.0|, rtol=0.3}}); np.linalg.{{pinv|matrix_rank}}(q, hermitian=True)
np.diagflat({ANY}{{|, k=1|, k=-2}}); np.resize({ANY}, {{(2, 4)|70|0|()|-1}})
np.trapezoid({ANY}{{|, u|, x=y|, x=V|, dx=0.5|, dx=z}}{AXIS})
np.isin({{x|h|X|e|z}}, {{h|y|range(2, 30)|[]|[np.nan, 2.5, 3]}}{{|, invert=True}}{{|, kind="sort"}})
np.pad({{x|t|x[:1]|e}}, {{2|(1, 0)|7|-1}}, {{"edge"|"reflect"|"symmetric"|"wrap"|"minimum"|"linear_ramp"}})
np.pad({{x|v}}, {{1|(0, 2)|9}}, {{"reflect"|"symmetric"}}, reflect_type="odd"); np.pad(x, 1, "empty").shape
np.repeat(x, {{k|k[0]|k[:5]|[1.5]}}{AXIS}); np.average(t, {{(0, 2)|(2, 0)}}, x[:3, :5]{{|.T}}{{|, True}})
np.cov(x, {{fweights|aweights}}={{k + 1|k - 2|k / 2 + 1|k[:3]}}{{|, ddof=0}}); np.cov(x.T, y[:1].T, False, fweights=k + 1)
np.{{zeros|ones}}({{3|(2, 0)|()|-1}}{{|, dtype="i1"|, dtype="U2"}}{{|, order="F"}}, like=x)
np.full({{6|(2, 6)|4}}, {{2|2.5|V|v}}{{|, dtype="f4"}}{{|, order="F"}}, like=x); np.empty(3{{|, "f4", "F"}}, like=x).shape
np.{{eye|tri}}({{3|0|-1}}{{|, M=5}}{{|, k=1|, k=-9}}{{|, dtype="i1"}}, like=x); np.eye(2, order="F", like=x)
np.identity(3{{|, dtype="?"}}, like=x); np.arange({{3|70_000|1, 9, 2|0.5, 9e3, 0.1|9e4, 2, -1|1, 2, 0}}{{|, dtype="f4"|, dtype="i4"}}, like=x)
"""
ALONG_AN_AXIS = f"""
np.{{cumsum|cumprod|nancumsum|nancumprod}}({ANY}{AXIS}{{|, dtype="f8"|, dtype="i8"}})
np.cumsum(x, axis=0, out={{y|X|f}}); np.{{fmin|subtract|logical_or|bitwise_xor}}.accumulate({ANY}{AXIS})
np.{{cumulative_sum|cumulative_prod}}({ANY}{AXIS}{{|, dtype="f8"}}{{|, include_initial=True}})
np.{{sort|argsort}}({ANY}{AXIS}{{, kind="stable"|, stable=True}}); np.sort(h, {{None|2}}{{|, kind="heap"|, kind="x"}})
np.partition({{x|h|t|z|e}}, {{2|[0, -1]|9|1.5}}{AXIS}).{{shape|dtype}}; np.partition(h, {{2|[2, 4]|-4}})[:, 2]
{{x|h|x[1:].T}}.{{sort|argsort}}({{-1|0|None}}, kind="stable"); q.argpartition(3)[3, 3]; q[3].partition({{3|9}})
np.argpartition(q, {{3|[3, 0]|9}}{AXIS})[3, 3]
np.{{median|nanmedian}}({ANY}{AXIS}{KEEP}); np.median(t, {{(0, 2)|()|(0, 0)}})
np.{{median|nanmedian}}(x + 0, overwrite_input=True)
np.{{quantile|nanquantile}}({ANY}, {{0.3|1|[0.1, 1]|[[0.5], [0]]|2|k / 4}}{AXIS}{{|, method="nearest"|, method="hazen"}}{KEEP})
np.{{percentile|nanpercentile}}({ANY}, {{30|[10, 100]|101}}{AXIS}{{|, method="lower"|, method="x"}}{KEEP})
np.{{quantile|nanquantile|percentile|nanpercentile}}(x + 0, 0.5, overwrite_input=True)
np.quantile(x, 0.5, axis=1, weights=V, method="inverted_cdf"); np.quantile(t, [0.5], (0, 2))
np.gradient({{x|h|v|t|s|z|e}}{{|, 2.0|, 2, z|, np.arange(6.0) ** 2|, np.arange(6)|, np.cumsum(k + 1)}}{AXIS}{{|, edge_order=2}})
np.{{convolve|correlate}}({{v|h[0]|V|v[:2]|v[:3]|z|x|s}}, {{u|V|V[:4]|h[1, :5]|2|[]}}{{|, mode="same"|, "full"|, "valid"|, "x"}})
np.lib.stride_tricks.sliding_window_view({{x|v|s}}, {{2|(2, 3)|9}}{AXIS}{{|, writeable=True}})
np.fft.{{fft|ifft|rfft|irfft|hfft|ihfft}}({{x|v|w|z|e|x[:1]}}{{|, n=4|, n=9|, n=0}}{AXIS}{{|, norm="ortho"|, norm="x"}})
np.fft.{{fft2|ifft2|rfft2|irfft2|fftn|ifftn|rfftn|irfftn}}({{w|v}}{{|, axes=(2, 0)|, axes=(0, 0)|, s=(2, 7), axes=(0, 1)|, s=(-1, 3), axes=(0, 1)}}{{|, norm="ortho"}})
np.fft.{{fftshift|ifftshift}}({{x|t|v}}{{|, axes=0|, axes=(0, -1)}})
"""
GROUPS = """
np.histogram({x|h|s|z|e|X}{|, bins=3|, bins=[0, 2, 9]|, bins=[1, 3, 3, 5]|, bins="auto"|, bins=0|, bins=np.sort(v)}{|, range=(1, 4)|, range=(2, 2)|, range=(x.min(), x.max())}{|, density=True}{|, weights=y})
np.histogram_bin_edges({x|h|e}{|, bins=3|, bins=[0, 2, 9]|, bins=2.5}{|, range=(1, 4)|, range=(4, 1)}{|, weights=y})
np.histogram2d(v, {u|V|k|u[1:]}{|, bins=3|, bins=[0, 2, 9]|, bins=[2, [0, 2, 9]]}{|, range=[(1, 4), (0, 9)]|, range=[None, (0, 9)]}{|, density=True}{|, weights=u})
np.histogramdd({w[0, :, :2]|(v[:4], k[:4])|v[:4]|e[:, :2]}{|, bins=3|, bins=(2, 3)}{|, range=[(1, 4), (0, 9)]}{|, density=True}{|, weights=w[1, :, 0]})
np.bincount({k|v|k - 1|K|k[:0]|k * 9000|x.argmax(0)|m[0]|x}{|, weights=u|, weights=u[1:]}{|, minlength=2|, minlength=300|, minlength=-1})
np.unique({x|h|v|t|z|e|s|x.T}{|, return_index=True}{|, return_inverse=True}{|, return_counts=True}{|||, axis=0}{|, sorted=True}); np.unique(h, return_counts=True, equal_nan=False)
np.{unique_all|unique_counts|unique_inverse}({x|z}); np.sort(np.unique_values({x|h})); np.unique_values(z); np.unique(v, axis=0, sorted=False).size
np.{add|subtract|multiply|maximum|fmin|logical_or|divide}.at({x|X}, {k|K|k - 5|k + 3|(k, K)|(k, 1)|k[0]|m|m[:, 0]}, {v|V|2|2.5|z|y[:1]})
np.add.at({t|t[::-1]|t.T}, {(slice(None), k % 3)|(k % 3, ..., k % 3)|np.ix_(K % 3, K % 3)|(..., k.reshape(2, 3) % 3)|1|k[:0]}, {1|z|v[:, None]})
np.{add|multiply|minimum|logical_and}.reduceat({x|v|h}, {[0, 2]|[1, 2, 4]|[3, 1]|[9]|k}{|, axis=-1}{|, dtype="f8"})
"""
BY_DASK = """
np.union1d({x|v|h}, {u|V}); np.isin({x|h|X|s|z}, {u|V|[1, 2]|2|h}{|, invert=True})
"""
BY_NUMPY = """
np.{sort_complex|trim_zeros|real_if_close|unwrap|diagflat|vander|poly|roots|polyder|polyint}(v)
np.{unstack|min_scalar_type}({x|z})
np.{array_equal|array_equiv|intersect1d|setdiff1d|setxor1d|kron|column_stack}(x, {x|X})
np.{polyadd|polysub|polymul|polydiv|polyval|trapezoid}(v, {u|V})
np.column_stack([v, u])
np.{hsplit|vsplit|dsplit}(t, [1]); np.resize(x, (2, 4)); np.lexsort((v, u))
np.{cross|linalg.cross}(x[:, :3], y[:, 3:]); np.polyfit(k, v, 1)
np.{linspace|logspace|geomspace}(v, 3, 4); np.packbits(m)
np.unpackbits(x); np.piecewise(x, [m], [np.cumsum, 1])
np.apply_along_axis({np.sum|np.sort}, 1, x); np.apply_over_axes(np.sum, t, [0, 2])
np.{array2string|array_str|array_repr}(x); np.{save|savetxt|savez|savez_compressed}(F, x)
np.{emath.sqrt|emath.log|emath.log2|emath.log10|emath.arccos|emath.arcsin|emath.arctanh}(-x)
np.emath.{logn|power}(2, x); np.polynomial.polynomial.{polyval2d|polygrid2d}(V, V, q)
np.polynomial.polynomial.polyvalnd((V, V), q); np.in1d(v, u)
np.linalg.{cholesky|inv|det|slogdet|eigh|eigvalsh|eig|eigvals|cond|matrix_rank|pinv}(q)
np.linalg.cholesky(q, upper=True); np.linalg.{solve|lstsq|tensorsolve}(q, v[:4])
np.linalg.svd({x|x.T}{|, full_matrices=False|, compute_uv=False}); np.linalg.matrix_power(q, 2)
np.linalg.qr({x|x.T}{|, mode="r"|, mode="complete"}); np.linalg.tensorinv(q, 1)
np.linalg.{svdvals|diagonal|trace|matrix_norm|vector_norm}(x); np.linalg.multi_dot([x, y.T, x])
np.linalg.{matmul|outer|vecdot}(v, u); np.linalg.tensordot(x, y)
np.{asarray|asanyarray|array|ascontiguousarray|asfortranarray|require}({x|X}, like=x)
np.fromfunction(np.add, (2, 3), like=x); np.fromiter(K, "f4", like=x)
"""
CALLS = [
    call
    for text in (
        INDEXING,
        ASSIGNING,
        OPERATORS,
        UFUNCS,
        METHODS,
        PLANNED,
        ALONG_AN_AXIS,
        GROUPS,
        BY_DASK,
        BY_NUMPY,
    )
    for call in re.split(r"; |\n", text.strip())
]


class Tagged(np.ndarray):
    """A subclass that computes as a plain array does, like those of PySCF."""


def spellings(call):
    parts = re.split(r"\{(.*?)\}", call)
    choices = [part.split("|") if n % 2 else [part] for n, part in enumerate(parts)]
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def operands(dtype, seed, lazy):
    """Small whole numbers from 1 to 5, with ties. The same for the same seed."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        values = rng.integers(1, 6, shape)
        if dtype[0] == "c":
            values = values + 1j * rng.integers(0, 3, shape)
        return np.asarray(values > 2 if dtype == "?" else values).astype(dtype)

    values = {
        "x": draw(5, 6),
        "y": draw(5, 6),
        "h": draw(5, 6),
        "t": draw(3, 4, 5),
        "v": draw(6),
        "u": draw(6),
        "z": draw(),
        "e": draw(0, 3),
        "w": draw(3, 4, 5),
        "f": np.ones((5, 6)),
        "q": (np.eye(4) * 9 + np.ones((4, 4))).astype(dtype),
        "k": rng.integers(0, 5, 6),
        "m": rng.random((5, 6)) < 0.5,
    }
    if dtype[0] in "fc":
        values["h"][rng.random((5, 6)) < 0.2] = np.nan
    eager = {"X": draw(5, 6), "V": draw(6), "K": rng.integers(0, 5, 6)}
    eager["M"] = rng.random((5, 6)) < 0.5
    kept = rng.random(6) < 0.6
    kept[:2], kept[-3:] = (
        False,
        True,
    )  # A first chunk may hold nothing of the selection.
    chunks = int(rng.integers(2, 7))
    if lazy:
        values = {
            name: ct.asarray(da.from_array(x, -1 if name == "w" else chunks))
            for name, x in values.items()
        }
        kept = ct.asarray(da.from_array(kept, chunks))
        # Ours finds a selection's length, so Dask makes the array that has none.
        values["s"] = as_array(plain(values["v"])[plain(kept)])
    else:
        values["s"] = values["v"][kept]
    return values | eager | {"F": io.BytesIO()}


def disagreement(text, dtype, seed):
    """Make a call on both sides. Say how ours is not NumPy's, or give None."""
    with warnings.catch_warnings(action="ignore"):
        (theirs, their_error), (ours, our_error) = (
            _outcome(text, operands(dtype, seed, lazy)) for lazy in (False, True)
        )
    if their_error or our_error:
        return None if their_error and our_error else f"{their_error!r}, {our_error!r}"
    tolerance = {"f2": 1e-2, "f4": 1e-5, "c8": 1e-5}.get(dtype, 1e-9)
    try:
        for name in theirs:
            _assert_same(ours[name], theirs[name], tolerance, name)
    except AssertionError as error:
        return str(error)
    return None


def _outcome(text, names):
    """Give the result and every operand that the call names, or else its error."""
    used = [x for x in names if re.search(rf"(?<![\w.]){x}\b", text)]
    is_statement = re.search(r" [-+*/%&^@<]*= ", text.replace(" <= ", ""))
    try:
        exec(text if is_statement else f"result = {text}", globals(), names)
        arrays = {x: names[x].copy() for x in used if x in "XVKM"}
        result = names.get("result")
        if not _holds_lazy(result):
            result = _computed(result)
        for name in arrays:  # What a lazy result took from these must not change.
            names[name][...] = 0
        found = {x: _computed(names[x]) for x in used if x not in arrays}
        return found | arrays | {"result": _computed(result)}, None
    except Exception as error:
        return None, error


def _holds_lazy(value):
    if isinstance(value, list | tuple):
        return all(map(_holds_lazy, value))
    return isinstance(value, da.Array)


def _computed(value):
    if isinstance(value, list | tuple):
        return [_computed(x) for x in value]
    if isinstance(value, io.BytesIO):
        return len(value.getvalue())
    if not isinstance(value, da.Array):
        return value.copy() if isinstance(value, np.ndarray) else value
    found = np.asanyarray(value.compute())
    claimed = [
        n if np.isnan(m) else m for n, m in zip(found.shape, value.shape, strict=True)
    ]
    if (found.shape, found.dtype) != (tuple(claimed), value.dtype):
        return f"{found.shape} {found.dtype} that claims {value.shape} {value.dtype}"
    return found


def _assert_same(ours, theirs, tolerance, name):
    if isinstance(theirs, list):
        assert isinstance(ours, list) and len(ours) == len(theirs), f"{name}: {ours!r}"
        for a, b in zip(ours, theirs, strict=True):
            _assert_same(a, b, tolerance, name)
    elif isinstance(theirs, np.ndarray | np.generic) and theirs.dtype.kind in "fc":
        assert not isinstance(ours, str), ours
        coarse = max(tolerance, 10 * float(np.finfo(theirs.dtype).eps))
        np.testing.assert_allclose(
            ours, theirs, coarse, coarse, err_msg=name, strict=True
        )
    else:
        np.testing.assert_array_equal(ours, theirs, name, strict=True)
