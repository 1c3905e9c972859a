"""Calls of every function and method of the drop-in, as source text that NumPy can run too.

Calls are parted by semicolons. Marks in front say what a call cannot do: `!` waits for numbers, so it is not traced
or mapped, and `~` is at a kink or a jump, so it has no derivative to compare. `@` makes tensors from nothing, or is
a function that NumPy does not hand on.
"""

import functools
import re
import sys
from typing import NamedTuple

import numpy as np

_random = np.random.default_rng(0)
_normal = _random.standard_normal
ARRAYS = {
    "a": _normal((3, 4)),
    "b": _normal((3, 4)),
    "q": _normal((3, 3)),
    "t": _normal((2, 3, 4)),
    "v": _normal(4),
    "u": _normal(3),
    "w": _normal(7),
    "s": np.array(0.3),
    "p": _random.uniform(0.2, 0.9, 4),
    "up": np.sort(_normal(7)),
    "f": _normal((3, 4)).astype(np.float32),
    "h": _normal(4).astype(np.float16),
    "z": _normal((3, 4)) + 1j * _normal((3, 4)),
    "y": _normal(4) + 1j * _normal(4),
    "i": _random.integers(-9, 10, (3, 4)),
    "k": np.array([2, 0, 2, 1]),
    "j": np.array([100, -100, 7, 0], np.int8),
    "m": np.array([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]], bool),
    "n": np.where([[0, 1, 0, 0], [0, 0, 0, 0], [1, 0, 0, 1]], np.nan, _normal((3, 4))),
    "odd": np.array([-np.inf, -1.5, -0.0, 0.0, 2.5, np.inf, np.nan, np.nan]),
    "nil": np.zeros((0, 3)),
}

_TABLE = """
add(a, v, out=b); add(a, 1, b); add(v, 1, out=a); add(a, b, out=f); add(i, i, dtype=float32); add(a, b, order="F")
add(1, 2.0); @add([s, s], 1); add(u[:, None], v, out=(a,)); ~add(a, b, out=i, casting="unsafe"); sin(f, dtype=float64)
divide(a, b * m, out=zeros_like(a), where=m); log(a, out=b, where=a > 0); power(k, k - 1, out=k, where=k > 0)
divmod(a, p, out=(b, None)); modf(a, b); matmul(q, a, out=b); vecdot(z, a, axis=0); multiply(a[1:], 2, out=a[:-1])
matmul(a, v); vecdot(z, y); fmod(i, k - 1); ~fmod(odd, 2); ~modf(odd); ~spacing(odd[1:5])
~fmax(odd, odd[::-1]); fmin(n, v); ~heaviside(odd, 0.5); exp2(y); ~cbrt(odd); float_power(j, 2); ~logaddexp2(odd, 1)
add.reduce(a); add.reduce(j, None); multiply.reduce(t, (0, 2), keepdims=True); maximum.reduce(a, 1, initial=0.5)
@minimum.reduce([a, b]); logical_and.reduce(i, 1); logical_xor.reduce(m, None); bitwise_and.reduce(i, where=m)
subtract.reduce(a); divide.reduce(k + 1); logaddexp.reduce(t, (0, 2), keepdims=True); hypot.reduce(w); fmax.reduce(n)
bitwise_or.reduce(k[:0]); subtract.reduce(v, initial=2); add.accumulate(a, 1); multiply.accumulate(a)
maximum.accumulate(w); logical_or.accumulate(m, -1); subtract.accumulate(a, 1); logaddexp.accumulate(t, 2)
add.reduceat(w, [0, 3, 2, 5]); maximum.reduceat(a, [0, 2], 1); multiply.outer(u, a); subtract.outer(k, 2)
add.at(u, k, v); add.at(a, (k, k), 1); subtract.at(u, k, v); multiply.at(u, k, v); maximum.at(a.T, k, u)
minimum.at(u, [0, 0, 0, 1, 0, 0, 2], w); bitwise_or.at(k, [0, 0], [4, 8])

real(z); imag(z); real(a); angle(z); angle(a, deg=True); angle(f); round(a); round(a, 2); around(z, 1); round(i, 1)
round(i * 17, -1); round(f, 1); round(a * 99, -1, out=b); fix(a * 3); clip(a, -0.5, v * 0 + 1); clip(a, None, 0.1)
clip(i, 0.5, 3); clip(a, min=0, out=b); clip(i, -2, 2, dtype=float); sinc(a); sinc(k); sinc(f); sinc(v * 0); i0(v)
~nan_to_num(odd) / 1e300; nan_to_num(n, False, 7); ~nan_to_num(odd, nan=1, posinf=2, neginf=-3); nan_to_num(n + 1j)
nan_to_num(k); isposinf(odd); isneginf(odd); isreal(z * m); iscomplex(z * m); !~real_if_close(a + 0j); !real_if_close(z)
!where(m); where(m, a, 0); where(k, 1.0, f); where(s > 0, s, 1); select([a > 1, m], [b, v], -1); select([m], [f])
!piecewise(a, [a < 0, a > 1], [lambda x: -x, 5, sqrt]); !piecewise(v, v < 0, [sin]); isclose(a, a + 1e-6)
isclose(odd, odd); isclose(odd, odd, equal_nan=True); isclose(k, 2, atol=1); allclose(f, f + 1e-9); allclose(a, b)
array_equal(a, a); array_equal(a, v); array_equal(n, n, True); array_equiv(v, [v, v]); array_equiv(a, u)

@array(a); @array([[1, 2]], float32); @array([v, v * 2]); @array(v, ndmin=3); @array(a, copy=None); @array(s)
@array(a, order="F"); @asarray(a); @asarray(a, float32); @asanyarray([s, 1]); @asarray(a.T, order="C")
@ascontiguousarray(a); @ascontiguousarray(a[:, ::2]); @ascontiguousarray(s); @asfortranarray(a); @from_dlpack(k + 1)
copy(a); copy(s); astype(a, float32); astype(a, float64, copy=False); @zeros(3); @zeros((2, 3), int, "F"); @ones(())
@empty((2, 0), float32); @full((2, 4), v); @full(2, 7); @full(2, 7.5, int); zeros_like(f); ones_like(a, int, shape=2)
empty_like(nil); full_like(i, 2.5); full_like(a, s); zeros(2, like=a); @eye(3); @eye(2, 4, k=1, dtype=int)
@identity(2, bool); @tri(3, 4, -1); @arange(5); @arange(1, 2, 0.3); @arange(stop=3); @arange(4, step=2, dtype=float32)
@ndarray((2, 0, 3), float32); @ndarray(0); @ndarray(shape=(2,), dtype=uint8, buffer=bytearray(b"abc"), offset=1)
@linspace(0, 1); linspace(s, 2, 5, False, True); linspace(u, 1, 4, axis=1); @linspace(0, 9, 4, dtype=int)
@linspace(0, 1, 1, retstep=True); logspace(s, 2, 4); logspace(0, s, 3, base=p, axis=1); @logspace(0, 3, 4, base=2)
geomspace(s, 100, 4); geomspace(-p, -8, 3, False); @geomspace(1j, 8j, 4); @geomspace(1, 16, 5, dtype=float32)
meshgrid(u, k); meshgrid(u, v, w, indexing="ij"); meshgrid(u, v, sparse=True)
meshgrid(u, v, sparse=True, copy=False)[1]; ix_(k, k[:2]); !ix_(m[0], [1]); @indices((2, 3))
@indices((2, 3), float, True); @fromfunction(lambda x, y: x - y, (2, 3)); @mgrid[0:3]; @mgrid[:2, -1:1:3j]
@ogrid[:2, 1:4]; @ogrid[0:1:5j]; vander(v); vander(k, 2, True); vander(f[0], 0); @r_[v, 0, 1:3, u]; @r_[f[0], 1.5]
@r_[0:1:3j]; @r_[a, b]; @c_[u, a, u]; @c_[1:4, 4:7]

reshape(a, (2, -1)); reshape(a, (4, 3), "F"); reshape(a.T, 12); reshape(a, 12, copy=True); ravel(a); ravel(a.T)
ravel(a.T, "F"); ravel(v[::2], "K"); transpose(t); permute_dims(t, (1, 0, 2)); matrix_transpose(t); moveaxis(t, 0, -1)
swapaxes(t, 0, -1); rollaxis(t, 2); rollaxis(t, 0, 3); rollaxis(t, 0, -1); squeeze(a[:1]); expand_dims(a, (0, -1))
atleast_1d(s); atleast_1d(v, 1); atleast_2d(s, v, t); atleast_3d(s, v, a); broadcast_to(v, (2, 4)); flip(t, (0, 2))
broadcast_arrays(a, b); add(*broadcast_arrays(v, u[:, None])); fliplr(a); flipud(a); rot90(a); rot90(t, 2)
rot90(t, -1, (2, 1)); rot90(a, 4); roll(a, 5); roll(a, (1, -1), (0, 1)); tile(v, (2, 2)); tile(a, 1); repeat(a, 2)
repeat(a, [1, 0, 2], 0); !repeat(v, k); tril(a, 1); triu(v); resize(a, (5, 3)); resize(v, 2); resize(nil, 2); pad(a, 1)
pad(a, (1, 2), "reflect"); pad(v, 2, constant_values=s); lib.stride_tricks.sliding_window_view(a, (2, 3))
lib.stride_tricks.sliding_window_view(t, (2, 2), (-1, 2)); apply_along_axis(sum, 0, a)
apply_along_axis(lambda x, c: outer(x, x) * c, 1, t, 2)

concatenate([a, f]); concatenate((a, v), None); concat([u, [1, 2]], dtype=float32); concatenate([a[:1], a[1:]], out=b)
concatenate(t, 1); concatenate([a]); stack([a, b], -1); stack([v, v, v], out=a); vstack([a, v]); vstack([s, 1])
hstack([u, s, 2]); hstack([a, q]); dstack([a, b]); column_stack([u, a]); block([[q, a], [u, v]]); block([s, 1, v])
block(a); unstack(a, axis=1); split(a, 2, 1); split(w, [2, 5, 9]); array_split(w, 3); !split(w, k[:1]); hsplit(a, [1])
hsplit(v, 2); vsplit(a, 3); dsplit(t, 2); append(a, 1); append(a, [v], 0); delete(a, 1, 0); delete(w, [0, -1])
delete(a, s_[::2], 1); !delete(v, m[0]); delete(v, []); insert(v, 1, s); insert(a, 1, u, 1)
insert(a, [1], u[:, None], 1); insert(v, [3, 0, 3], u); insert(v, 2, u); insert(a, s_[:2], 0, 0); insert(k, -1, 2.5)
insert(a, 5, 9); !trim_zeros(r_[0, 0, v, 0]); !trim_zeros(k * [0, 0, 1, 0], "b"); !trim_zeros(k * 0)

take(a, k); take(a, [[0, -1]], 1); take(a, 2); take(v, i, mode="wrap"); take(v, i, mode="clip", out=a)
take_along_axis(a, argsort(b)); take_along_axis(a, k, None); choose(k, [v, 0, a]); choose(i, [1, 2.5], mode="clip")
!compress(m[0], a, 1); !compress([0, 1], a); !extract(m, a); !nonzero(i); !flatnonzero(m); !argwhere(m); !argwhere(s)
put(a, k, u); put(a.T, [1, -1], 7); put(v, i, 0.5, "clip"); put_along_axis(a, argmax(b, 1, keepdims=True), s, 1)
put_along_axis(a, k, v, None); putmask(a, m, w); putmask(a, m, b); place(a, m, u); copyto(a, v); copyto(f, a, where=m)
copyto(j, 3); fill_diagonal(a, s); fill_diagonal(q, u); fill_diagonal(a.T, [1, 2])
fill_diagonal(t.reshape(8, 3), 0, True); fill_diagonal(t[:, :2, :2], 5); diagonal(a, 1); diagonal(t, -1, 2, 0)
diagonal(a, 9); diag(a); diag(v, -1); diag(k, 2); diagflat(a[:2, :2], 1); unravel_index(k + 3, (2, 3))
unravel_index(argmax(t), t.shape, "F"); ravel_multi_index((k, k), (3, 5))
ravel_multi_index((i, k), (3, 2), ("wrap", "clip"), "F")

sum(a); sum(j); sum(t, (0, 2), float32, keepdims=True); sum(a, 0, out=v); sum(a, 1, initial=2, where=m); sum(nil, 0)
@sum([a, b], 0); prod(a, 1, where=m, initial=3); prod(r_[v, 0]); nansum(n, 0); nanprod(n, 1); nansum(k); max(a)
amax(i, 0); min(a, 1, u); amin(t, (0, 1), keepdims=True); max(a, 1, initial=0.5, where=m); min(nil, initial=1)
~max(odd); nanmax(n, 1); nanmin(n); ~nanmax(odd.reshape(4, 2), 1); nanmin(i, 0); nanmax(n, 0, initial=0); argmax(a)
argmin(a, 0, k); nanargmax(n, 1); nanargmin(n, keepdims=True); any(m, 0); all(i, 1, where=m); any(a > 1, where=m)
cumsum(a); cumsum(j, 0, int8); cumprod(a, 1, out=b); nancumsum(n); nancumprod(n, 0)
cumulative_sum(a, axis=1, include_initial=True); cumulative_prod(v); mean(i); mean(z, 0); mean(f, 1, float64)
mean(a, 1, where=m); nanmean(n, 0, keepdims=True); ~nanmean(odd[6:]); var(z, 0, ddof=1)
var(a, 1, where=m, correction=1); var(f, dtype=float64); std(a, 1, None, u); std(a, 0, mean=v[None]); std(i)
nanvar(n, 1, ddof=1); ~nanvar(n, 1, ddof=2); nanstd(n, 1); nanstd(n + 1j * a); ptp(a, 0); count_nonzero(i)
count_nonzero(odd, 0, keepdims=True)

average(i); average(a, 1, p); average(t, (2, 1), b.T ** 2, True); average(f, 0, returned=True, keepdims=True)
average(k, weights=k); cov(a); cov(v); cov(v, p); cov(a, b, False, True); cov(z, ddof=0); cov(f, dtype=float32)
cov(a, fweights=k, aweights=p); cov(a, aweights=p, bias=True); corrcoef(a); corrcoef(v, k); corrcoef(z); corrcoef(v)
median(w); median(a); median(i, 0); median(t, (0, 2), keepdims=True); median(f, 1); ~median(n, 1); ~median(odd[:6])
nanmedian(n, 1); nanmedian(n, 0, v); ~nanmedian(odd[6:]); ~median(nil, 0); quantile(a, 0.3); quantile(f, 0.3, 1)
quantile(f, [0, 0.4, 1], 0); quantile(t, p.reshape(2, 2), (0, 1), keepdims=True); quantile(i, s); percentile(w, 50)
percentile(i, [10, 75], 1); ~quantile(n, 0.5, 1); nanquantile(n, p, 1); nanpercentile(n, 40); percentile(f, 20)
quantile(i, p, method="lower"); quantile(w, p, method="higher"); quantile(w, [0.25, 0.75], method="nearest")
quantile(w, [0.5, 0.6], method="midpoint"); quantile(w, p, method="inverted_cdf")
quantile(w, [0, 0.3, 1], method="hazen"); quantile(w, p, method="weibull"); quantile(w, p, method="median_unbiased")
quantile(w, p, method="normal_unbiased"); quantile(w, p, method="interpolated_inverted_cdf")

histogram(a); histogram(i, 4); histogram(f, 3, (-1, 1)); histogram(a, up * 2, weights=b); histogram(a, 3, density=True)
histogram(k, [0, 1, 2]); ~histogram(odd, 2, (-2, 3)); histogram(nil, 2); histogram(s); histogram(v, 2, weights=k)
histogram_bin_edges(a, 3); histogram2d(v, p, 2); histogram2d(v, p, (2, 3), [(-2, 2), (0, 1)], True, p)
histogram2d(v, p, [-2, 0, 0.5, 2]); histogramdd(a.T, 2); histogramdd([v, p], [[-3, 0, 3], 2]); histogramdd(w)
!bincount(k); !bincount(k, v, 5); !bincount(k[:0]); !bincount(k, k); digitize(a, up); digitize(k, [0, 1, 2], True)
digitize(k, [2, 1, 0]); digitize(k, [2, 1, 0], True); digitize(odd, up)
histogram2d(f[0], p, 2)

sort(a); sort(a, None); sort(z, 0); ~sort(odd[::-1], kind="stable"); argsort(a, 0); argsort(k, stable=True)
partition(w, 3)[3]; argpartition(w, (0, -1))[::6]; sort_complex(v); sort_complex(j); lexsort((v, k)); lexsort(i)
searchsorted(up, a); searchsorted(w, 0.1, "right", argsort(w)); isin(i, k); isin(k, [2], invert=True); !unique(i)
!unique(i, True, True, True); !~unique(odd, return_counts=True); !~unique(odd, equal_nan=False); !unique(nil)
!unique(m, True, True, True, 1); !unique(stack([a, b, a]), axis=0); !sort(unique_values(k)); !unique_counts(k)
!unique_inverse(i); !unique_all(w); !union1d(k, v); !intersect1d(i, k, return_indices=True); !setdiff1d(i, k)
!setdiff1d(w, v, True); !setxor1d(k, [1, 5])

dot(a, v); dot(q, a, b); dot(t, t.transpose(0, 2, 1)); dot(s, f); dot(u, t); dot(y, y); vdot(z, a); vdot(k, k)
inner(t, a); inner(v, 2); outer(a, y); outer(u, v, a); tensordot(t, a); tensordot(t, q, (1, 0)); einsum("ij,j", a, v)
einsum("ii->i", q); einsum(a, [0, 1], b, [2, 1], [0, 2], out=q, optimize=True); einsum("i,i", j, j, dtype=int64)
kron(q, a); kron(v, t); kron(s, u); cross(u, q); cross(a, b, axis=0); cross(t, u, axisa=1, axisc=0)
trace(a); trace(t, 1, 1, 2); trace(m); convolve(w, u); convolve(v, w, "same"); convolve(w, y, "same")
convolve(u, w, "valid"); convolve(j, j); convolve(m[0], m[1]); ~convolve(odd, u); convolve(s, v); correlate(w, y)
correlate(y, w, "same"); correlate(w, v, "same"); correlate(u, w, "same"); correlate(u, y, "full")
correlate(v, p, "same")

diff(a); diff(a, 2, 0); diff(m); diff(v, prepend=0, append=u); diff(v, 0); ediff1d(a); ediff1d(v, s, [1, 2])
gradient(a); gradient(i, 2, axis=0); gradient(f, 0.5, 2.0); gradient(a, s, edge_order=2); gradient(w, up)
gradient(z, u, v, edge_order=2); gradient(v[:2], p[:2]); trapezoid(a); trapezoid(a, u, axis=0); trapezoid(a, b)
trapezoid(k, dx=s); unwrap(w * 5); unwrap(a * 4, axis=0); unwrap(i, period=4); unwrap(i, period=5); unwrap(w * 9, 7)
unwrap(f * 4); interp(a, up, w); interp(s, up, w * 1j); interp(a, up[2:5], u, -7, s); ~interp(k, [0, 1, 2], u)
~interp(odd, up, w); interp(v, [0], [3]); interp(w * 4, p, v, period=1.5)
~interp([0, 0.5, 1, 1.5, 2, 2.5, 3], [0, 1, 2, 3], odd[[1, 5, 5, 4]]); ~interp(k, [0, 1, 1, 2], v)

polyval(v, a); polyval([1, 0, 2], k); polyval(y, s); polyval(u, 2.0); polyadd(u, v); polysub(u, v); polymul(u, v)
polyder(w, 2); polyder(k); polyint(v); polyint(k, 2, [1, 2]); polyint(f[0], 2, 3); !polyfit(up, w, 2)
!polyfit(u, a, 1, w=p[:3]); !polyfit(up, w, 1, cov=True); !polyfit(v, a.T, 1, cov="unscaled")
!polyfit(up, w, 3, full=True)

shape(t); @ndim([v, v]); size(a); size(a, 1); iscomplexobj(z); isrealobj(z); result_type(f, 1.0, int8)
can_cast(f, float64); common_type(f, k); may_share_memory(a, a.T); may_share_memory(a, b); @isscalar(a[0, 0])
@isscalar(s); @isscalar(2); !array2string(a, precision=2); !array_repr(k); !array_str(f); @hanning(5); @hamming(4)
@blackman(3); @bartlett(4); @kaiser(4, 2.5); @diag_indices(2); @tril_indices(3, -1); @triu_indices(2, m=3)
diag_indices_from(q); tril_indices_from(a); triu_indices_from(a, 1); @frombuffer(b"ab", uint8)
@fromiter(range(3), float); @loadtxt(["1 2", "3 4"], unpack=True); @genfromtxt(["1,", "3,4"], delimiter=",")

a.all(0, where=m); m.any(); a.argmax(1); a.argmin(keepdims=True); w.argpartition(2)[2]; a.argsort(0)
a.astype(float32, "F"); k.astype(float, casting="safe"); a.astype(float, copy=False); k.choose([v, p, 0]); a.clip(0)
a.clip(max=0.2, out=b); !a.compress([1, 0, 1], 0); z.conj(); a.conjugate(); a.copy("F"); a.cumprod(0)
a.cumsum(1, None, b); t.diagonal(0, 1, 2); a.dot(v); a.fill(s); i.fill(2.5); a.flatten(); a.flatten("F"); a.max(0, v)
a.mean(0, float32); a.min(initial=-9); !m.nonzero(); (w.partition(3), w.sort()); a.prod(1); a.put([0, 5], u[:2])
a.ravel(); a.repeat(2, 1); a.reshape(2, 6); a.reshape((6, 2), order="F"); a.round(1); up.searchsorted(v); a.T.sort()
a[None].squeeze(0); a.std(1, ddof=1); a.sum(1, float32, None, True); t.swapaxes(0, 1); a.take(k, 1); q.trace()
t.transpose(1, 0, 2); t.transpose(); a.var(0, None, None, 1); !a.T.tobytes(); !a.tobytes("F"); f.itemsize; z.nbytes
!~a.item(5); !~a.item(1, -1); !~a.item((0, 1)); a.flat[5]; a.T.flat[1:9:2]; a.flat[k]; list(u.flat); len(a.flat)
a.T.flat.__setitem__(s_[::5], u[:2]); a.flat.copy(); setattr(a, "flat", w); setattr(z, "real", v)
setattr(z[0], "imag", 2); setattr(a, "real", b); a.__divmod__(p); p.__rdivmod__(3); a[0, 0].__round__(2)
!a[0, 0].__round__()
"""


class Call(NamedTuple):
    name: str
    marks: str

    @property
    def arrays(self):
        """The inputs that the text names."""
        code = re.sub(r'"[^"]*"', "", self.name)
        return {name: ARRAYS[name] for name in re.findall(r"(?<![\w.])\w+\b(?!=[^=])", code) if name in ARRAYS}

    def run(self, module, arrays):
        """The result, with `module`'s functions."""
        return _as_function(self.name, module.__name__, tuple(arrays))(*arrays.values())


@functools.cache
def _as_function(text, module_name, parameters):
    module = sys.modules[module_name]
    used = {name: getattr(module, name) for name in re.findall(r"(?<![\w.])\w+", text) if name in module.__all__}
    return eval(f"lambda {', '.join(parameters)}: {text}", used)


def parse(table):
    texts = [text.strip() for text in re.split(r"[;\n]", table) if text.strip()]
    return [Call(source := text.lstrip("!~@"), text.removesuffix(source)) for text in texts]


_BEFORE_2_5 = "cross(u[:2], v[:2]); cross(u[:2], q)"
_FROM_2_5 = "sort(a, 0, descending=True); argsort(i, stable=True, descending=True); a.sort(descending=True)"
CALLS = parse(_TABLE) + parse(_BEFORE_2_5 if np.lib.NumpyVersion(np.__version__) < "2.5.0.dev0" else _FROM_2_5)
CALLS += parse("matvec(t, v); vecmat(y, z.T)") if hasattr(np, "matvec") else []
