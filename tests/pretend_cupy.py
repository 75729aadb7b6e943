"""A stand-in for CuPy 14 on NumPy, with two devices and optional TF32 products.

It has only the functions that anypca and array-api-compat call, each with CuPy's own parameters.
Like CuPy, it refuses NumPy arrays as operands and never turns into one unasked. It is stricter in
one way: computing on an array whose device is not the current one is always an error.
"""

import contextlib
import dataclasses
import functools
import operator
import sys
import types

import numpy as np
import scipy.linalg
import scipy.sparse

DEVICES = 2
TF32_DROPPED_BITS = 13


@dataclasses.dataclass
class State:
    device: int = 0
    tf32: bool = False
    linalg: str = "ignore"  # What happens when a factorisation fails.
    rounded_products: int = 0
    calls: list = dataclasses.field(default_factory=list)


STATE = State()


class Device:
    __hash__ = None

    def __init__(self, device=None):
        self.id = STATE.device if device is None else int(device)
        self._earlier = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._earlier.append(STATE.device)
        STATE.device = self.id
        return self

    def __exit__(self, *_):
        STATE.device = self._earlier.pop()


def _unwrap(value, device):
    if isinstance(value, ndarray):
        if value.device.id != device:
            raise ValueError(f"the array is on {value.device}, and the current device is {device}")
        return value.values
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (list, tuple):
        return type(value)(_unwrap(item, device) for item in value)
    return value


def _wrap(value, device):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value), device)
    if isinstance(value, list | tuple):
        return tuple(_wrap(item, device) for item in value)
    return value


def kernel(function, parameters=None):
    """A NumPy function as one of the current device. `parameters` has CuPy's signature."""

    def run(*args, **kwargs):
        if parameters:
            parameters(*args, **kwargs)
        device = STATE.device
        STATE.calls.append(function.__name__)
        kwargs = {name: _unwrap(value, device) for name, value in kwargs.items()}
        with np.errstate(all="ignore"):
            return _wrap(function(*_unwrap(args, device), **kwargs), device)

    run.__name__ = function.__name__
    return run


def _as_tf32(a):
    half = 1 << (TF32_DROPPED_BITS - 1)
    return ((a.view(np.int32) + half) & -(2 * half)).view(np.float32)


def matmul(a, b):
    if STATE.tf32 and a.dtype == b.dtype == np.float32:
        STATE.rounded_products += 1
        return _as_tf32(a) @ _as_tf32(b)
    return a @ b


class ndarray:
    __hash__ = None
    __array_ufunc__ = None  # NumPy's scalars leave the operation to this class.

    def __init__(self, values, device):
        self.values, self._device = values, device

    device = property(lambda self: Device(self._device))
    dtype = property(lambda self: self.values.dtype)
    shape = property(lambda self: self.values.shape)
    ndim = property(lambda self: self.values.ndim)
    size = property(lambda self: self.values.size)
    T = property(lambda self: ndarray(self.values.T, self._device))
    mT = property(lambda self: ndarray(self.values.mT, self._device))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, index):
        # A view needs no kernel, so it can be taken from any device.
        return _wrap(self.values[_unwrap(index, self._device)], self._device)

    def view(self, dtype=None):
        return ndarray(self.values.view(dtype), self._device)

    def astype(self, dtype, order="K", casting=None, subok=None, copy=True):
        if not copy and dtype == self.dtype:
            return self
        return kernel(np.ndarray.astype)(self, dtype, order)

    def copy(self, order="C"):
        return ndarray(self.values.copy(order), STATE.device)

    def reshape(self, *shape, order="C"):
        return kernel(np.ndarray.reshape)(self, *shape, order=order)

    __setitem__ = kernel(operator.setitem)
    __matmul__ = kernel(matmul)


def _reflected(function):
    return lambda self, other: function(other, self)


def _read(function):
    return lambda self: function(self.values)


for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    forward = kernel(getattr(operator, f"__{name}__"))
    setattr(ndarray, f"__{name}__", forward)
    setattr(ndarray, f"__r{name}__", _reflected(forward))
    setattr(ndarray, f"__i{name}__", kernel(getattr(operator, f"__i{name}__")))
for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{name}__", kernel(getattr(operator, name)))
for function in (bool, int, float, len):
    setattr(ndarray, f"__{function.__name__}__", _read(function))


def array(obj, dtype=None, copy=True, order="K", subok=False, ndmin=0, *, blocking=False):
    values = obj.values if isinstance(obj, ndarray) else obj
    return ndarray(np.array(values, dtype, order=order, ndmin=ndmin), STATE.device)


def asarray(a, dtype=None, order=None, *, copy=None, blocking=False):
    if isinstance(a, ndarray) and a.device.id == STATE.device and not copy:
        return a.astype(dtype or a.dtype, copy=False)
    return array(a, dtype)


def asnumpy(a, stream=None, order="C", out=None, *, blocking=True):
    return np.array(a.values if isinstance(a, ndarray) else a, order=order)


def count_nonzero(a, axis=None):
    return np.asarray(np.count_nonzero(a, axis))


def cholesky(a):
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        if STATE.linalg == "raise":
            raise
        return np.tril(a)  # Finite, and wrong.


def solve_triangular(
    a, b, trans=0, lower=False, unit_diagonal=False, overwrite_b=False, check_finite=False
):
    if a.shape[:-2] != b.shape[: a.ndim - 2] or b.ndim < a.ndim - 1:
        raise ValueError("incompatible batch count")
    (solve,) = scipy.linalg.get_blas_funcs(["trsm"], [a])  # Like cuBLAS, it checks nothing.
    solve = functools.partial(solve, 1, lower=lower, trans_a=trans, diag=unit_diagonal)
    return np.vectorize(solve, signature="(m,m),(m,n)->(m,n)")(a, b)


@contextlib.contextmanager
def errstate(*, linalg=None):
    earlier, STATE.linalg = STATE.linalg, linalg or STATE.linalg
    try:
        yield
    finally:
        STATE.linalg = earlier


class csr_matrix:
    """Stands for the compressed formats. Each keeps a SciPy matrix."""

    def __init__(self, arg1, shape=None, dtype=None, copy=False):
        if not scipy.sparse.issparse(arg1):
            arg1 = scipy.sparse.csr_matrix(_unwrap(arg1, STATE.device), shape, dtype, copy)
        if arg1.dtype.char not in "?fdFD":
            raise ValueError("Only bool, float32, float64, complex64 and complex128 are supported")
        self._matrix, self._device = arg1, STATE.device
        self.shape, self.dtype, self.ndim = arg1.shape, arg1.dtype, 2
        self.data = ndarray(arg1.data, STATE.device)
        self.indices = ndarray(arg1.indices.astype(np.int32), STATE.device)
        self.indptr = ndarray(arg1.indptr.astype(np.int32), STATE.device)

    @property
    def _here(self):
        _unwrap(self.data, STATE.device)
        return self._matrix

    T = property(lambda self: csr_matrix(self._here.T))
    has_canonical_format = property(lambda self: self._here.has_canonical_format)

    def tocsr(self, copy=False):
        return csr_matrix(self._here.tocsr(copy))

    def copy(self):
        return csr_matrix(self._here.copy())

    def sum_duplicates(self):
        self._here.sum_duplicates()
        self.__init__(self._matrix)

    def toarray(self, order=None, out=None):
        return ndarray(self._here.toarray(), STATE.device)

    def __add__(self, other):
        return csr_matrix(self._here + other._here)

    def __matmul__(self, other):
        if isinstance(other, csr_matrix):
            return csr_matrix(self._here @ other._here)
        product = self._here @ _unwrap(other, STATE.device)
        return ndarray(np.asfortranarray(product), STATE.device)


def _reduction(a, axis=None, out=None, keepdims=False): ...
def _typed_reduction(a, axis=None, dtype=None, out=None, keepdims=False): ...
def _new(shape, dtype=float, order="C"): ...
def _like(a, dtype=None, order="K", subok=None, shape=None): ...
def _join(tup, axis=0, out=None, *, dtype=None, casting="same_kind"): ...
def _ufunc(*args, out=None, dtype=None, casting="same_kind"): ...


UFUNCS = """
    abs arccos arccosh arcsin arcsinh arctan arctan2 arctanh ceil cos exp floor hypot invert
    isfinite isinf isnan left_shift log log1p log2 maximum minimum power right_shift sign sin sqrt
    tanh
"""
FUNCTIONS = {
    **dict.fromkeys(UFUNCS.split(), _ufunc),
    **dict.fromkeys(["all", "any", "max", "min"], _reduction),
    **dict.fromkeys(["argmax", "argmin", "mean", "prod", "sum"], _typed_reduction),
    **dict.fromkeys(["empty", "ones", "zeros"], _new),
    **dict.fromkeys(["ones_like", "zeros_like"], _like),
    **dict.fromkeys(["concatenate", "stack"], _join),
    **dict.fromkeys(["argsort", "sort"], lambda a, axis=-1, kind=None: ...),
    **dict.fromkeys(["tril", "triu"], lambda m, k=0: ...),
    "arange": lambda start, stop=None, step=1, dtype=None: ...,
    "broadcast_arrays": lambda *args: ...,
    "broadcast_to": lambda array, shape: ...,
    "cumsum": lambda a, axis=None, dtype=None, out=None: ...,
    "diagonal": lambda a, offset=0, axis1=0, axis2=1: ...,
    "expand_dims": lambda a, axis: ...,
    "eye": lambda N, M=None, k=0, dtype=float, order="C": ...,
    "flip": lambda a, axis=None: ...,
    "full": lambda shape, fill_value, dtype=None, order="C": ...,
    "full_like": lambda a, fill_value, dtype=None, order="K", subok=None, shape=None: ...,
    "moveaxis": lambda a, source, destination: ...,
    "nonzero": lambda a: ...,
    "reshape": lambda a, newshape, order="C": ...,
    "round": lambda a, decimals=0, out=None: ...,
    "searchsorted": lambda a, v, side="left", sorter=None: ...,
    "squeeze": lambda a, axis=None: ...,
    "take": lambda a, indices, axis=None, out=None: ...,
    "take_along_axis": lambda a, indices, axis: ...,
    "tile": lambda A, reps: ...,
    "transpose": lambda a, axes=None: ...,
    "where": lambda condition, x=None, y=None: ...,
}
FACTORISATIONS = {
    "eigh": lambda a, UPLO="L": ...,
    "inv": lambda a: ...,
    "slogdet": lambda a: ...,
    "lstsq": lambda a, b, rcond="warn": ...,
    "qr": lambda a, mode="reduced": ...,
    "solve": lambda a, b: ...,
    "svd": lambda a, full_matrices=True, compute_uv=True: ...,
}
FROM_NUMPY = """
    bool_ complex64 complex128 complexfloating dtype finfo float16 float32 float64 floating iinfo
    inf int8 int16 int32 int64 integer intp issubdtype nan signedinteger uint8 uint16 uint32 uint64
    unsignedinteger
"""


def _contents():
    """The names in each module."""
    return {
        "cupy": {
            **{name: getattr(np, name) for name in FROM_NUMPY.split()},
            **{name: kernel(getattr(np, name), known) for name, known in FUNCTIONS.items()},
            **{f.__name__: kernel(f) for f in (count_nonzero, matmul)},
            **{f.__name__: f for f in (array, asarray, asnumpy, ndarray)},
        },
        "cupy.linalg": {
            **{n: kernel(getattr(np.linalg, n), known) for n, known in FACTORISATIONS.items()},
            "cholesky": kernel(cholesky),
        },
        "cupy.fft": {},
        "cupy.cuda": {"Device": Device},
        "cupy.cuda.device": {"Device": Device},
        "cupy.cuda.runtime": {"getDeviceCount": lambda: DEVICES},
        "cupyx": {"errstate": errstate},
        "cupyx.scipy": {},
        "cupyx.scipy.linalg": {"solve_triangular": kernel(solve_triangular)},
        "cupyx.scipy.sparse": {
            "csr_matrix": csr_matrix,
            "issparse": lambda x: isinstance(x, csr_matrix),
        },
    }


def _is_cupys(module):
    return not {"cupy", "cupyx"}.isdisjoint(module.split("."))


@contextlib.contextmanager
def installed():
    """Within this, `import cupy` gives the stand-in. Whatever was built on it goes afterwards."""
    real = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_cupys(name)}
    for name, contents in _contents().items():
        module = sys.modules[name] = types.ModuleType(name)
        vars(module).update(contents)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    try:
        yield
    finally:
        for name in list(filter(_is_cupys, sys.modules)):
            del sys.modules[name]
        sys.modules.update(real)
