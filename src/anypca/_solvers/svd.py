"""The thin SVD of X, which never squares the condition number."""

from anypca._backend import Array, step
from anypca._linalg.dense import svd
from anypca._solvers.problem import Goal, Solution, exact_solution
from anypca._view.base import View


def solve(view: View, goal: Goal) -> Solution:
    return solve_factor(view.factor(), goal)


def solve_factor(factor: Array, goal: Goal) -> Solution:
    """X = QR has the singular values and right singular vectors of R."""
    return exact_solution(*_eigenpairs(factor), goal, factor.dtype)


@step
def _eigenpairs(factor: Array) -> tuple[Array, Array]:
    roots, vectors = svd(factor)
    return roots**2, vectors
