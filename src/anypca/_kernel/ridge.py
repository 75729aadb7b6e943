"""Kernel ridge regression from scores back to rows, which is how scikit-learn finds pre-images."""

from typing import Any

from anypca._backend import Array
from anypca._contract import check_matrix_size
from anypca._kernel.functions import Kernel
from anypca._model.apply import Side, apply, features
from anypca._model.mapping import Mapping


class KernelRidge(Mapping):
    """The rows of scores z are k(z, scores)·coefficients."""

    kernel: Kernel
    scores: Array
    coefficients: Array

    def predict(self, z: Any) -> Any:
        source = Side("components", self.scores.shape[1])
        return apply(self, KernelRidge._rows, z, None, source, features(self))

    def _rows(self, z: Array) -> Array:
        return self.kernel.each_block(
            z, self.scores, lambda k: self.ops.matmul(k, self.coefficients)
        )


def kernel_ridge(kernel: Kernel, scores: Array, rows: Array, alpha: float) -> KernelRidge:
    ops, n = kernel.ops, scores.shape[0]
    check_matrix_size(n, "use model_.inverse_transform, which needs no such matrix")
    with ops.session():
        unit = ops.xp.ones_like(kernel.unit) if kernel.function == "linear" else kernel.unit
        kernel = kernel._replace(origin=0 * scores[:1, :], unit=unit).measured(scores)
        matrix = kernel.matrix(scores) + alpha * ops.eye(n, scores.dtype)
        zeros = 0 * rows[0, :]
        return KernelRidge(
            mean=zeros,
            mean_remainder=zeros,
            scale=zeros + 1,
            kernel=kernel,
            scores=scores,
            coefficients=ops.xp.linalg.solve(matrix, rows),
        )
