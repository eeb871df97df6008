"""The penalties of a path: as given, or chosen from the data."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import as_count
from .._core.devices import vary_like
from .._core.module import Module
from .._core.stages import stage
from .._core.transforms import is_known, is_outside_any_trace
from .._engine import Options, as_solver, minimise, set_out
from .._input import explain_negative, read_floats
from .._objective import Objective, Problem, Survey
from .._penalties import Penalty, Term

_MOST_LAMBDAS = 10**6
_MOST_KEPT = 2**31 - 1  # Coefficients and steps of history, over a whole path.
# As in glmnet (Friedman, Hastie and Tibshirani, 2010): the last penalty over the first, with more
# columns than rows and with fewer, and the `l1_ratio` below which the first stops growing.
_WIDE_DEPTH, _DEPTH, _LEAST_RATIO = 1e-2, 1e-4, 1e-3
_MARGIN = 1e-4  # On the first penalty. It keeps rounding from waking a weight.
_RIDGE_TOP, _RIDGE_BOTTOM = 10, 1e-5  # Of the stiffest column's curvature, and of the softest's.
_OCTAVES, _BISECTIONS = 50, 24  # Of the search for a first penalty, which is good to 1e-5.
_ROUNDING = 1e-6  # A relative difference that float32 may have made.
_PINNING, _PINNED_TOL, _PINNED_STEPS = 1e25, 1e-12, 100  # An L1 penalty that no weight escapes.


class Grid(Module):
    """The penalties of a path.

    Attributes:
        lambdas: None until they are chosen from the data.
        varied: how many of the problem's last terms they scale, in place of the elastic net.
    """

    lambdas: Any
    l1_ratio: Any
    factor: Any
    size: int = eqx.field(static=True)
    varied: int = eqx.field(static=True)
    progress: bool = eqx.field(static=True)

    @np.errstate(all="ignore")  # The fit reports an overflow.
    def apply(self, problem: Problem, strength: ArrayLike) -> Problem:
        if self.varied:
            scaled = (term.replace(strength=strength) for term in problem.terms[-self.varied :])
            return problem.replace(terms=(*problem.terms[: -self.varied], *scaled))
        if self.l1_ratio is None:
            return problem.replace(penalty=Penalty(strength * self.factor))
        l2, l1 = (strength * share * self.factor for share in (1 - self.l1_ratio, self.l1_ratio))
        return problem.replace(penalty=Penalty(l2, l1))

    def at_its_weakest(self, problem: Problem) -> Problem | None:
        """None unless it is known now. A grid that is yet to be chosen will be positive."""
        if not all(map(is_known, jax.tree.leaves(self))):
            return None
        grid = jax.device_get(self)
        least = np.finfo(problem.dtype).eps if grid.lambdas is None else grid.lambdas.min()
        return grid.apply(problem, least)


def read_grid(
    problem: Problem, lambdas: Any, l1_ratio: Any, factor: Any, varied: int, options: Options
) -> Grid:
    dtype, d = problem.dtype, problem.X.shape[1]
    if isinstance(lambdas, int | np.integer):
        lambdas, size = None, as_count(lambdas, "lambdas", 1, _MOST_LAMBDAS)
    else:
        lambdas = read_floats(lambdas, "lambdas", dtype)
        if lambdas.ndim != 1 or not (size := len(lambdas)):
            raise ValueError(
                f"`lambdas` must be a 1-d grid or a static int, not of shape {lambdas.shape}."
            )
    kept = size * (problem.size + options.history)
    as_count(kept, "lambdas * (coefficients + history)", 0, _MOST_KEPT)
    if l1_ratio is not None and (l1_ratio := read_floats(l1_ratio, "l1_ratio", dtype)).ndim:
        raise ValueError("`l1_ratio` must be a scalar. To try several values, use `jax.vmap`.")
    factor = read_floats(factor, "penalty_factor", dtype)
    if factor.shape not in ((), (d,)):
        raise ValueError(f"`penalty_factor` must have shape () or ({d},), not {factor.shape}.")
    if factor.ndim and problem.penalize_bias:
        raise ValueError("`penalize_bias=True` needs a scalar `penalty_factor`.")
    grid = Grid(lambdas, l1_ratio, factor, size, varied, options.progress)
    if is_outside_any_trace((problem, grid)):
        _check_values(grid)
    return grid


def _check_values(grid: Grid) -> None:
    if grid.l1_ratio is not None and not 0 <= grid.l1_ratio <= 1:
        raise ValueError(f"`l1_ratio` is {grid.l1_ratio}. It must lie between 0 and 1.")
    for name, values in (("lambdas", grid.lambdas), ("penalty_factor", grid.factor)):
        if values is not None and (message := explain_negative(values, name)):
            raise ValueError(message)


@stage
def choose_lambdas(
    grid: Grid, problem: Problem, objective: Objective, survey: Survey, options: Options
) -> Float[Array, " m"]:
    """The given grid, or one that is even in the logarithm. A chosen grid has no derivative."""
    if grid.lambdas is not None:
        return grid.lambdas
    problem, options, grid = lax.stop_gradient((problem, options, grid))
    factor = problem.with_only(Penalty(grid.factor)).column_penalty()[0].l2
    factor = jnp.where(problem.is_padding, 0, factor)
    # From here on, columns are in the units that the penalties see.
    scale, penalised = objective.design.frame.scale, factor > 0
    if problem.units is not None:
        scale /= problem.column_units
    varied = problem.terms[len(problem.terms) - grid.varied :]
    if any(term.is_proximal for term in varied):
        gradient = _gradient_at_zero(problem, objective, survey, options, grid) * scale
        top, bottom = _proximal_range(
            problem, survey, varied, gradient, _variances(objective, survey, factor, scale)
        )
    elif grid.l1_ratio is None:
        if varied:  # In the user's units, since a `Prior` keeps to those.
            alone = problem.replace(penalty=Penalty(0 * grid.factor), terms=varied)
            scale = objective.design.frame.scale
            penalty = alone.column_penalty(options.axis_name)[0].replace(l2=0 * factor)
            factor = penalty.stiffness(0 * survey.null.theta).reshape(-1, len(factor)).mean(0)
        top, bottom = _ridge_range(_variances(objective, survey, factor, scale), factor)
    else:
        gradient = _gradient_at_zero(problem, objective, survey, options, grid)
        slope = jnp.abs(gradient) * scale
        ratio = jnp.maximum(grid.l1_ratio, _LEAST_RATIO)
        top = (1 + _MARGIN) * jnp.where(penalised, slope / factor, 0).max() / ratio
        depth = _depth(problem, survey)
        # Where the smallest column would enter if it were as telling as the best. It gets at
        # least three quarters of the grid's decades, so even columns leave the grid as it is.
        spread = jnp.sqrt(_variances(objective, survey, factor, scale))
        telling = jnp.where(spread > 0, slope / spread, 0).max()
        last_top = telling * (spread / factor).min(where=spread > 0, initial=jnp.inf) / ratio
        bottom = jnp.fmin(top, last_top / depth**0.25) * depth * jnp.minimum(10 * ratio, 1)
    usable = (bottom > 0) & (top < jnp.inf)  # If no penalty changes anything, any grid will do.
    top, bottom = jnp.where(usable, top, 1), jnp.where(usable, bottom, _DEPTH)
    return top * (bottom / top) ** jnp.linspace(0, 1, grid.size, dtype=top.dtype)


def _depth(problem: Problem, survey: Survey) -> Array:
    return jnp.where(survey.concentration * (~problem.is_padding).sum() > 1, _WIDE_DEPTH, _DEPTH)


def _proximal_range(
    problem: Problem, survey: Survey, varied: tuple[Term, ...], gradient: Array, variance: Array
) -> tuple[Array, Array]:
    """From the least penalty past which `prox` holds the gradient's pull in the same place.

    For a norm that place is zero, and this is where every weight vanishes.
    """
    (term,) = (term for term in varied if term.is_proximal)
    net = problem.replace(terms=(), units=None).column_penalty()[0]
    pull = net.prox_move(0 * gradient, -gradient, jnp.ones((), gradient.dtype))
    pull = pull[..., : problem.X.shape[1]]

    def held_at(power: Array) -> Array:
        return term.prox(pull, 2**power)

    def halve(_: Any, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        held = (jnp.abs(held_at(middle) - limit) <= _ROUNDING * jnp.abs(pull)).all()
        return jnp.where(held, ends[0], middle), jnp.where(held, middle, ends[1])

    reach = vary_like(jnp.asarray(_OCTAVES, pull.dtype), pull, term)
    limit = held_at(reach)
    top = (1 + _MARGIN) * 2 ** lax.fori_loop(0, _BISECTIONS, halve, (-reach, reach))[1]
    # As for the lasso, it reaches lower where the columns' scales differ.
    depth, least = _depth(problem, survey), variance.min(where=variance > 0, initial=jnp.inf)
    bottom = top * depth * jnp.fmin(1, jnp.sqrt(least / variance.max()) / depth**0.25)
    return top, jnp.where(top > 2 ** (1 - reach), bottom, 0)


def _ridge_range(variance: Array, factor: Array) -> tuple[Array, Array]:
    """From far above the stiffest penalised column's curvature to far below the softest one's."""
    stiffness, counted = variance / factor, variance > 0
    softest = stiffness.min(where=counted, initial=jnp.inf)
    return _RIDGE_TOP * stiffness.max(where=counted, initial=0), _RIDGE_BOTTOM * softest


def _variances(objective: Objective, survey: Survey, factor: Array, scale: Array) -> Array:
    """Of the solver's columns times `scale`; zero if unpenalised or constant within rounding."""
    variances = survey.variances if objective.has_free_bias else survey.squares
    return jnp.where(factor > 0, variances * scale**2, 0)


def _gradient_at_zero(
    problem: Problem, objective: Objective, survey: Survey, options: Options, grid: Grid
) -> Array:
    """At the fit in which every penalised weight is zero. It includes fixed smooth penalties."""
    fixed = problem.terms[: len(problem.terms) - grid.varied]
    smooth = tuple(term for term in fixed if not term.is_proximal)
    is_plain = problem.likelihood.is_log_loss and problem.offset is None and not grid.factor.ndim
    spares_bias = grid.varied and problem.penalize_bias  # Only the fixed `l2` and `l1` reach it.
    if is_plain and not (smooth or spares_bias):
        return survey.null.gradient
    pinning = jnp.where(grid.factor > 0, _PINNING, 0).astype(problem.dtype)
    if spares_bias:
        of_bias = 0 * pinning if problem.penalty.l1 is None else problem.penalty.l1
        pinning = jnp.append(jnp.full(problem.X.shape[1], pinning), of_bias)
    pinned = problem.replace(penalty=Penalty(problem.penalty.l2, pinning), terms=smooth)
    # The gradient is wanted, not the value.
    tol = _PINNED_TOL if problem.dtype == jnp.float32 else None
    exact = Options(
        as_solver(None, pinned),
        tol,
        None,
        _PINNED_STEPS,
        axis_name=options.axis_name,
        searches=False,
    )
    objective, start = set_out(pinned, objective, survey, None, exact)
    return minimise(objective, survey, exact, start)[0].point.gradient
