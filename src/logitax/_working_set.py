"""Examining a wide L1 problem through the few columns that are nonzero or about to be."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ._certificate import Examination, examine
from ._objective import Objective, Point
from ._survey import Survey
from ._transforms import T, when


def examine_where_due(
    objective: Objective,
    survey: Survey,
    point: Point,
    form_matrix: bool,
    due: Bool[Array, ""],
    previous: Examination,
) -> Examination:
    """`examine` where `due`, on a working set of columns if one can hold the solution."""
    size, l1 = objective.design.working_set_size, objective.penalty.l1
    if size is not None and l1 is not None:
        p = len(l1)
        held = ((point.theta != 0) | (l1 == 0)).reshape(-1, p).any(0)
        held |= jnp.arange(p) == p - 1  # The bias.
        fits = due & (held.sum() <= 0.9 * size)

        def on_working_set() -> Examination:
            urge = jnp.abs(point.gradient).reshape(-1, p).max(0) / l1
            priority = jnp.where(held, jnp.inf, urge)[:-1].astype(jnp.float32)
            columns = jnp.append(lax.top_k(priority, size - 1)[1], p - 1)
            exam = examine(*_narrow(objective, survey, point, columns), form_matrix, fits)
            complete = (held | (urge > 1)).sum() < size
            return exam._replace(
                direction=jnp.zeros_like(point.theta).at[..., columns].set(exam.direction),
                gap_is_bound=exam.gap_is_bound & complete,
            )

        previous, due = when(fits, on_working_set, previous), due & ~fits
    return when(due, lambda: examine(objective, survey, point, form_matrix, due), previous)


def _narrow(
    objective: Objective, survey: Survey, point: Point, columns: Array
) -> tuple[Objective, Survey, Point]:
    def take(tree: T) -> T:
        return jax.tree.map(lambda per_column: per_column[..., columns], tree)

    parts = objective.design.narrow(columns), take(objective.penalty)
    return (
        eqx.tree_at(lambda objective: (objective.design, objective.penalty), objective, parts),
        survey._replace(means=take(survey.means), squares=take(survey.squares), correlation=None),
        point._replace(theta=take(point.theta), gradient=take(point.gradient), moments=None),
    )
