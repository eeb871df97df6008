"""Laplace's approximation of the marginal likelihood (MacKay, 1992).

See "The evidence" in docs/mathematics.md.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.exact import accurate_sum
from ..._core.models import Model
from ..._core.stages import stage
from ..._core.tolerances import tolerances
from ..._core.transforms import Static, is_traced
from ..._core.whitening import inverse_near, log_det_near, whiten
from ..._objective import Objective
from .fitted import Fitted, Verdict, ask, combine, matmul, read_bayesian_fit, report
from .information import gram, information_of, report_unidentified
from .levels import factor_to_eliminate

Scalar = Float[Array, ""]


def log_evidence(model: Model, X: Any, y: Any, **objective: Any) -> Scalar:
    """The log probability of the labels under the prior, `()`, by Laplace's approximation.

    The prior is the Gaussian that `l2`, a `Quadratic` and a `Prior` state, normalised. The first
    two are multiplied by the total weight. Unpenalised coefficients have a flat prior of density
    one; in a softmax, on those that sum to zero over the classes. Its gradient through `fit` tunes
    a prior with no held-out rows.

    An improper prior, or a coefficient that neither it nor the data identify, raises `ValueError`.
    Inside a trace it gives NaN. A `model` that is not the optimum gives a `ConvergenceWarning`.

    Args:
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        **objective: as in `covariance`, but for `firth` and `loss_fn`. Weights are frequencies.
    """
    problem = read_bayesian_fit("log_evidence", model, X, y, objective, "firth")
    for term in (term for term in problem.terms if not term.is_quadratic):
        raise ValueError(
            f"log_evidence cannot normalise the prior that {term.name} states. Use `l2`, a "
            "`Quadratic` or a `Prior`."
        )
    span = factor_to_eliminate(problem, "log_evidence", "Use `cross_validate`.")
    value, verdict, is_identified, is_proper = ask(_evidence, problem, model, Static(span))
    report(verdict, problem, model, X, warns=False)
    if not is_traced(is_proper) and not is_proper:
        raise ValueError(
            "The prior is improper: its precision is singular on the weights that it covers, as a "
            "graph Laplacian is. Add an `l2`."
        )
    report_unidentified("log_evidence", is_identified)
    report(verdict, problem, model, X)
    return value


@stage
def _evidence(fitted: Fitted, span: Static) -> tuple[Scalar, Verdict, Array, Array]:
    problem, objective, theta = fitted.problem, fitted.objective(), fitted.theta
    information = information_of(fitted, span.value)
    k, total = math.prod(theta.shape[:-1]), problem.total_weight()
    # A flat prior leaves out the shift of all classes, and any class that is always masked.
    contrasts = objective.loss.without_absent(jnp.ones(k, jnp.int32)).sum() - (k > 1)
    dimensions = jnp.where(objective.idle_shifts(theta), contrasts, k)
    in_users_units = 2 * (dimensions * jnp.log(objective.design.frame.scale)).sum()
    prior = _diagonal_prior if all(term.is_diagonal for term in problem.terms) else _general_prior
    distance, log_det, count, is_proper = prior(fitted, objective)
    value = (log_det - information.log_det - in_users_units) / 2
    value += (dimensions.sum() - count).astype(theta.dtype) / 2 * jnp.log(2 * jnp.pi / total)
    value -= total * (objective.mean_loss(theta, accurate_sum) + distance / 2)
    is_identified = information.is_complete(fitted, dimensions.sum())
    return (
        jnp.where(is_identified & is_proper, value, jnp.nan),
        fitted.verdict(),
        is_identified,
        is_proper,
    )


# Each gives the model's squared distance from the prior's mean, the log determinant of the
# penalty's Hessian on the coefficients that it covers, their number, and whether it is definite.


def _diagonal_prior(fitted: Fitted, _: Objective) -> tuple[Scalar, Scalar, Array, Bool[Array, ""]]:
    problem, frame = fitted.problem, fitted.problem.penalty_frame
    penalty = problem.column_penalty(None, frame)[0]
    at = problem.penalty_coefficients(fitted.model).astype(problem.dtype)
    precision, slope = penalty.curve(at, jnp.ones_like(at)), penalty.smooth_gradient(at)
    is_covered = precision > 0
    precision = jnp.where(is_covered, precision, 1)
    distance = (slope / precision * slope).sum()
    logs = jnp.log(precision) + (0 if frame is None else 2 * jnp.log(frame.scale) * is_covered)
    return distance, accurate_sum(logs), is_covered.sum(), jnp.bool_(True)


def _general_prior(
    fitted: Fitted, objective: Objective
) -> tuple[Scalar, Scalar, Array, Bool[Array, ""]]:
    penalty, frame = objective.penalty_as_stated()
    theta = frame.to_user(fitted.theta)
    fixed, at = lax.stop_gradient((penalty, theta))
    is_covered = jnp.broadcast_to(fixed.stiffness(at), at.shape) > 0

    def stack(basis: Array) -> Array:
        return basis.T.reshape(-1, *at.shape)

    def gram_in(basis: Array, penalty: Any = fixed) -> Array:
        return gram(lambda v: penalty.curve(at, v) + ~is_covered * v, stack(basis), fitted.problem)

    whitening, identity = whiten(gram_in, at.ravel()), jnp.eye(at.size, dtype=at.dtype)
    matrix = gram_in(whitening.unit, penalty)
    slope = combine(whitening.unit.T, penalty.smooth_gradient(theta).ravel())
    log_det = log_det_near(identity, matrix) - 2 * whitening.log_volume
    # A matrix that is singular but for its rounding has about this much curvature.
    lengths = ((whitening.unit * whitening.sizes[:, None]) ** 2).sum(0)
    is_definite = (lengths * tolerances(at.dtype).eigenvalue_floor < 0.1).all()
    is_proper = ~whitening.is_flat.any() & (is_definite | (fixed.covers() | ~is_covered).all())
    return (
        matmul(slope, inverse_near(identity, matrix), slope),
        log_det,
        is_covered.sum(),
        is_proper,
    )
