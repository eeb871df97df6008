"""How the columns, or a wide table's few rows, depend on each other: one eigendecomposition."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.control import when
from .._core.exact import power_of_two_near, reciprocal
from .._core.kernels import diagonal_of, eigh, identity, totals
from .._core.stages import is_staged, stage
from .._core.tolerances import tolerances
from .objective import Objective
from .problem import Problem

_LEAST_EIGENVALUE = 1e-5  # A sample's smaller ones would make a preconditioner magnify rounding.
_LEAST_VARIANCE = 1e-4  # Of a sampled column's mean square. Less than this may be rounding.
# In entries that a step reads: the cost of each of the matrix's, and of a step that reads none.
_DECOMPOSITION, _LEAST_STEP = 500, 18_000
_LEAST_COST = 4  # In steps. Even under a very strong ridge it saves about three.
_FIRM = 2000  # Mean squares over `l2`, summed. Up to here the ridge settles collinear columns.


class Correlation(NamedTuple):
    """The eigendecomposition of the columns' correlation matrix, on a sample of rows."""

    spectrum: Float[Array, " q"]
    vectors: Float[Array, "q p"]  # In rows.


def may_be_singular(spectrum: Float[Array, " q"]) -> Bool[Array, ""]:
    """Columns that are dependent on all rows are so on any sample."""
    return spectrum[0] <= 10 * _LEAST_EIGENVALUE


class RowSpan(NamedTuple):
    """The eigendecomposition of X X', for the user's columns less `center` and over `unit`."""

    spectrum: Float[Array, " n"]  # Zero where it is rounding.
    vectors: Float[Array, "n n"]
    center: Float[Array, " p"]  # In the solver's coordinates.
    unit: Float[Array, ""]


@stage
def row_span_of(objective: Objective, means: Array, support: Array | None) -> RowSpan:
    design: Any = objective.design
    scale = design.frame.scale
    counted = jnp.ones(design.X.shape[0], bool) if support is None else support
    is_weight = jnp.arange(len(scale)) < len(scale) - objective.use_bias
    if support is not None:  # Any centre will do, and lanes with other weights can share this one.
        shares = design.arrange(counted / jnp.maximum(counted.sum(dtype=scale.dtype), 1))
        means = design.reduce(lambda block, r: block.weighted_sum(r), shares)
    center = jnp.where(is_weight & objective.has_free_bias, means, 0)
    unit = power_of_two_near(totals(is_weight * scale / len(scale))[0])
    gram = design.row_gram(center, is_weight * scale * reciprocal(unit), counted)
    spectrum, vectors = eigh(gram)
    is_real = spectrum > tolerances(scale.dtype).eigenvalue_floor * spectrum[-1]
    return RowSpan(jnp.where(is_real, spectrum, 0), jnp.where(is_real, vectors, 0), center, unit)


def correlation_of(
    problem: Problem, objective: Objective, squares: Array, support: Array | None
) -> Correlation:
    """The identity, where it would cost more than the steps that it saves.

    Under a ridge those are about 2 sqrt(mean square / l2). By stages, a call costs more than both.
    """
    design, p = objective.design, len(squares)
    cost = _DECOMPOSITION * p * p / (problem.X.size().entries + _LEAST_STEP)  # In steps.
    is_plain = problem.is_standard and not problem.likelihood.shape and design.axis_name is None
    if is_staged() or cost < _LEAST_COST or not is_plain:
        return _correlation(objective, support, None)
    problem = lax.stop_gradient(problem)
    each = squares / problem.column_penalty(None, design.frame)[0].l2
    (looseness,) = totals(jnp.where(objective.is_free_bias, 0, each))
    repays = _or_mapped(~(looseness < min(p * (cost / 2) ** 2, _FIRM)), problem)
    return _correlation(objective, support, repays)


@jax.custom_batching.custom_vmap
def _or_mapped(repays: Bool[Array, ""], problem: Problem) -> Bool[Array, ""]:
    """True under `vmap`, whose lanes may share the decomposition but not their steps."""
    return repays


_or_mapped.def_vmap(lambda size, batched, repays, problem: (jnp.bool_(True), False))


@stage
def _correlation(objective: Objective, support: Array | None, repays: Any) -> Correlation:
    # The spectrum travels as a last row, since each array that leaves a branch costs a kernel.
    scale = objective.design.frame.scale
    is_diagonal = identity(len(scale))
    uncorrelated = jnp.asarray(np.vstack([is_diagonal, np.ones(len(scale))]), scale.dtype)

    def measure() -> Array:
        gram = objective.design.sketch(support)
        size, mean = diagonal_of(gram), jnp.zeros_like(gram[-1])
        if objective.has_free_bias:
            mean = gram[-1] * lax.rsqrt(jnp.maximum(gram[-1, -1], 1))
        variance = size - mean * mean
        inverse = jnp.where(variance > _LEAST_VARIANCE * size, lax.rsqrt(variance), 0)
        links = (gram - mean * mean[:, None]) * inverse * inverse[:, None]
        links = jnp.where(jnp.isfinite(links) & ~is_diagonal, links, 0)
        # Correlations too weak in sum to make the matrix singular cost a solver only a step or so.
        return when(totals(links * links)[0] >= 0.99, lambda: decompose(links), uncorrelated)

    def decompose(links: Array) -> Array:
        spectrum, basis = eigh(links + is_diagonal)
        return jnp.vstack([basis.T, jnp.maximum(spectrum, _LEAST_EIGENVALUE)])

    rows = measure() if repays is None else when(repays, measure, uncorrelated)
    return Correlation(rows[-1], rows[:-1])
