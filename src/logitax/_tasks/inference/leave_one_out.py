"""Each row's logits as if the fit had not seen it, by one Newton step."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.exact import about
from ..._core.models import Model, pack, without_nan
from ..._core.stages import stage
from ..._core.tolerances import tolerances
from ..._core.transforms import Static
from ..._input import trim_rows
from .factor import spread_of_logits
from .fitted import Fitted, Verdict, ask, read_fit, report
from .information import information_of, is_void
from .levels import factor_to_eliminate


def loo_logits(model: Model, X: Any, y: Any, **objective: Any) -> Float[Array, "n ..."]:
    """Each row's logits, `(n,)` or `(n, k)`, as if the fit had not seen that row. Differentiable.

    It takes one Newton step from the optimum, with the penalty held fixed against the summed loss.
    A row that is separated, or that alone determines a coefficient, gets NaN. Outside a trace it
    gives a `ConvergenceWarning` if `model` is not at a finite optimum.

    Args:
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        **objective: as in `covariance`, but for `firth` and `loss_fn`.
    """
    problem = read_fit("loo_logits", model, X, y, objective, "firth", "loss_fn")
    span = factor_to_eliminate(problem, "loo_logits", "Use `cross_validate`.")
    z, verdict = ask(_leave_one_out, problem, model, Static(span))
    report(verdict, problem, model, X)
    return trim_rows(z, problem.X.shape[0])


@stage
def _leave_one_out(fitted: Fitted, eliminated: Static) -> tuple[Array, Verdict]:
    problem, model = fitted.problem, fitted.model
    information, likelihood = information_of(fitted, eliminated.value), fitted.loss
    factor, frame = information.factor(information.inverse), fitted.frame
    X = problem.X.finite()
    broken = problem.X.broken_rows()
    y, weight, offset, _ = problem.rows(None)
    centred = about(frame.center, pack(without_nan(model)[0]))
    z = X.about(factor.center, jnp.atleast_2d(centred)).T
    z = z if offset is None else z + offset
    covariance, is_unidentified, _ = spread_of_logits(factor, X, z.T)

    influence = weight * jnp.moveaxis(covariance, 0, -1)
    least = tolerances(z.dtype).slight_share  # Of one minus a leverage. Less may be rounding.
    if likelihood.shape:
        p, residual = likelihood.curvature(z, y), likelihood.residual(z, y)
        step, rest = _step_of_classes(influence, p, residual, least)
        step = likelihood.balance(step)
    else:
        z, influence = z[0], influence[0, 0]
        rest = 1 - influence * likelihood.curvature(z, y)
        step = influence * likelihood.residual(z, y) / jnp.where(rest > least, rest, 1)
    unknown = (
        likelihood.without_absent(is_unidentified.T.astype(z.dtype)).any(0)
        | broken
        | is_void(fitted)
    )
    return jnp.where((rest > least) & ~unknown, z + step, jnp.nan).T, fitted.verdict()


def _step_of_classes(
    influence: Float[Array, "k k rows"], p: Array, residual: Array, least: float
) -> tuple[Float[Array, "k rows"], Float[Array, " rows"]]:
    """`(S^-1 - W)^-1 r` for the `influence` S, and the least pivot, which is one less a leverage.

    The row's Hessian W is the sum over classes of `p u u'`, for `u` the class's indicator less `p`.
    Each term is taken out in turn by the formula of Sherman and Morrison.
    """

    def take_out(state: tuple[Array, Array], unit: Array) -> tuple[tuple[Array, Array], None]:
        matrix, rest = state
        u, share = unit[:, None] - p, (unit[:, None] * p).sum(0)
        image = (matrix * u).sum(1)
        pivot = 1 - share * (image * u).sum(0)
        gain = share / jnp.where(pivot > least, pivot, 1)
        return (matrix + gain * image * image[:, None], jnp.minimum(rest, pivot)), None

    start = influence, 1 + 0 * influence[0, 0]
    matrix, rest = lax.scan(take_out, start, jnp.eye(len(p), dtype=p.dtype))[0]
    return (matrix * residual).sum(1), rest
