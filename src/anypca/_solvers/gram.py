"""The eigenvectors of XXᵀ, mapped back: for far more features than rows."""

from collections.abc import Callable

from anypca._linalg.dense import orthonormalise
from anypca._solvers import covariance
from anypca._solvers.problem import Goal, Solution
from anypca._view.base import View


def solve(view: View, goal: Goal) -> Solution:
    return on_transpose(covariance.solve, view, goal)


def on_transpose(solver: Callable[[View, Goal], Solution], view: View, goal: Goal) -> Solution:
    """If u is an eigenvector of XXᵀ, then Xᵀu is one of XᵀX, with the same eigenvalue.

    Mapping back magnifies a small component's error along the large ones, and gives noise where
    the rank runs out. Orthonormalising in order mends both.
    """
    transposed = view.transposed()
    solution = solver(transposed, goal)
    return solution._replace(vectors=orthonormalise(transposed.project(solution.vectors).mT))
