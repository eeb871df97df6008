"""The numbers that verdicts depend on and that differ by dtype, each with its reason.

They are allowances for rounding, or statements of what is promised. Numbers that only change how
fast a fit is, such as a solver's patience, stay beside the code that they tune.
"""

from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike


class Tolerances(NamedTuple):
    """Gaps are relative to the objective, and curvatures to the Hessian's diagonal.

    Attributes:
        eps: the spacing of floats at one.
        default_tol: half the promised gap, which leaves the other half for rounding in the proof.
        polished_gap: where solvers with curvature stop by default. The coefficients' error goes
            as the square root of the gap, so this is for their sake.
        polished_gap_with_matrix: the same where the Hessian is formed, and one more Newton step
            squares the gap at little cost.
        settled_gap: Newton's method ends with a step that is forecast to leave this gap. A rare
            column's weight is far from settled at any gap that float32 could see.
        coarsest_logit: a model whose bias has a wider spacing than this is not helped to converge,
            since its own predictions would round that much.
        curvature_floor: added to the Hessian in linear solves. Along exactly collinear columns the
            gradient is rounding, of about eps / sqrt(rows). This keeps the step there near one,
            and its decrement below `polished_gap`. Flatter directions are not resolved.
        first_jitter: added to a matrix before Cholesky's method, which needs it definite after
            rounding: 64 eps.
        derivative_accuracy: the squared relative error of the implicit derivative's linear solve;
            in float32, as small as conjugate gradients reliably reach.
        derivative_damping: that solve's `curvature_floor`. No later step makes up for what it holds
            back, which for a year and its square is 0.1%. With less, exact dependences would show.
        largest_outlier: the gap bound allows for entries this many times their column's typical
            size, or for the largest that the data can hold if that is more. Such a row hides the
            other rows' curvature while it has next to no probability left.
        negligible_loss: a loss this far below that of no model is taken as running to zero. The
            fit then stops, and the search for separation decides its status.
        cancellation: a sum of products counts as zero below this share of its terms: some
            hundreds of roundings, since the vector in it comes from a linear solve.
        unchanged_margin: the share of its terms by which a margin may fall along a direction that
            separates. A change of that share in the data would undo the fall. In float32 it is
            four roundings, and a code of 999999 among small numbers leaves an overlap of twenty.
        eigenvalue_floor: the rounding in the eigenvalues of a summed Gram matrix: about 8 eps in
            float32, and 50 in float64.
        exact_dependence: the curvature below which a combination of columns is taken as exactly
            zero. It is measured in a whitened basis, which resolves about eps * eigenvalue_floor.
        slight_share: the share of a unit vector in such a combination that may be rounding.
        downward_curvature: the negative curvature that the user's own loss may have at a minimum,
            as a share of the rows' own along that direction. Less may be their rounding.
    """

    eps: float
    default_tol: float
    polished_gap: float
    polished_gap_with_matrix: float
    settled_gap: float
    coarsest_logit: float
    curvature_floor: float
    first_jitter: float
    derivative_accuracy: float
    derivative_damping: float
    largest_outlier: float
    negligible_loss: float
    cancellation: float
    unchanged_margin: float
    eigenvalue_floor: float
    exact_dependence: float
    slight_share: float
    downward_curvature: float


_FLOAT32 = Tolerances(
    eps=2.0**-23,
    default_tol=5e-7,
    polished_gap=2e-8,
    polished_gap_with_matrix=2e-8,
    settled_gap=1e-11,
    coarsest_logit=2.0**-5,
    curvature_floor=2.0**-27,
    first_jitter=2.0**-17,
    derivative_accuracy=1e-9,
    derivative_damping=2.0**-32,
    largest_outlier=1e10,
    negligible_loss=1e-16,
    cancellation=3e-5,
    unchanged_margin=2.0**-21,
    eigenvalue_floor=1e-6,
    exact_dependence=1e-10,
    slight_share=3e-4,
    downward_curvature=1e-4,
)
_FLOAT64 = Tolerances(
    eps=2.0**-52,
    default_tol=5e-13,
    polished_gap=1e-18,
    polished_gap_with_matrix=1e-24,
    settled_gap=1e-22,
    coarsest_logit=2.0**-16,
    curvature_floor=2.0**-52,
    first_jitter=2.0**-46,
    derivative_accuracy=1e-20,
    derivative_damping=2.0**-56,
    largest_outlier=1e15,
    negligible_loss=1e-24,
    cancellation=1e-9,
    unchanged_margin=1e-12,
    eigenvalue_floor=1e-14,
    exact_dependence=1e-22,
    slight_share=1e-7,
    downward_curvature=1e-6,
)


def tolerances(dtype: DTypeLike) -> Tolerances:
    return _FLOAT32 if np.dtype(dtype) == np.float32 else _FLOAT64
