"""Whether a finite optimum exists.

It fails to just when some unpenalised direction raises a margin and lowers none (Albert and
Anderson, 1984). By Stiemke's lemma, the only alternative is positive multipliers, one for each
pair, under which the margins' gradients cancel. Neither depends on the rows' weights or on how far
a fit has gone. So the search for them is Newton's method on a *barrier*: a loss of the margins that
falls as minus their logarithm, and rises as half their square. Unlike the log loss it does not
fade, so every separated pair adds about one to its Newton decrement, however far out it is.
"""

import enum
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._core.control import first_of
from .._core.kernels import totals
from .._core.tolerances import tolerances
from .._likelihoods import Logits
from .._objective import Objective, Rows, Survey
from .._penalties import Penalty, Theta

# Any decrement below one proves overlap, and separated data keep it at one or more. The distance
# from one is for rounding, and for the damping.
OVERLAP_DECREMENT = 1e-2
MOST_SEARCH_STEPS = 60  # Each doubles an outlier's margin, and 40 reach the largest allowed for.
_LEAST_RISE = 8  # Of a margin along a direction that separates: in logits, and in `cancellation`s.
_GROWING = 16  # A column has settled once its step is this many times smaller than it is,
_STILL = 1e-4  # or moves a typical logit's square by less than this.


class Existence(enum.IntEnum):
    UNKNOWN = 0
    ATTAINED = 1
    SEPARATED = 2


def may_separate(objective: Objective, survey: Survey) -> Bool[Array, ""]:
    """With every weight penalised, only the bias can run off: past a lone class, or masks."""
    uncovered = ~objective.penalty.covers()
    # The survey has counted the classes, unless the loss may level off or a prior holds the bias.
    if objective.loss.is_log_loss and not objective.penalty.reaches_bias:
        uncovered &= ~objective.is_free_bias
    return (
        (totals(uncovered.astype(survey.means.dtype))[0] > 0)
        | survey.has_one_class
        | (objective.has_free_bias & survey.masks)
    )


def known_existence(objective: Objective, survey: Survey, attained: Any) -> Int[Array, ""]:
    """What is plain without a search, given whether an optimum is known to be `attained`."""
    return first_of(
        (survey.has_one_class, Existence.SEPARATED),
        (attained | ~may_separate(objective, survey), Existence.ATTAINED),
        otherwise=Existence.UNKNOWN,
    )


def as_barrier(objective: Objective, searching: Bool[Array, ""]) -> Objective:
    """While `searching` holds, the barrier on the rows that have weight. It keeps only masks.

    Quadratic terms stay, so that it runs off only where they are flat.
    """
    (y, weight, offset), loss, penalty = objective.rows, objective.loss.log_loss, objective.penalty
    if offset is not None:
        offset = jnp.where(searching, loss.masks_of(offset), offset)
    l2, l1 = (each if each is None else each * ~searching for each in (penalty.l2, penalty.l1))
    return objective.replace(
        rows=Rows(y, jnp.where(searching, weight > 0, weight), offset),
        loss=loss.replace(is_barrier=searching),
        penalty=penalty.replace(l2=l2, l1=l1),
    )


def is_unpenalised(penalty: Penalty, direction: Theta) -> Bool[Array, ""]:
    """Whether the quadratic terms are flat along it, within their rounding."""
    penalty = penalty.replace(smooth=tuple(term for term in penalty.smooth if term.is_quadratic))
    images = penalty.curve(direction, direction), penalty.stiffness(direction) * direction
    curvature, terms = totals(*(image * direction for image in images))
    return (curvature <= tolerances(direction.dtype).eigenvalue_floor * terms) & (terms < jnp.inf)


def growing_part(step: Theta, theta: Theta, survey: Survey) -> Theta:
    """Separating columns double at each step, while the others settle. A guess, to be checked."""
    size, so_far = largest_by_column(step), largest_by_column(theta)
    grows = (size > so_far / _GROWING) & (size * size * survey.squares > _STILL)
    return jnp.where(grows, step, 0)


def raised_and_lowered(
    objective: Objective, rows: Rows, change: Logits, squares: Array
) -> tuple[Array, Array]:
    """The rows whose `change` raises a margin, and those where it lowers one, past rounding.

    `squares` is the sum of its squared terms, with each column's `largest_by_column`.
    """
    least, most = objective.loss.log_loss.extreme_margins(change, rows.y, rows.offset)
    terms, limits = jnp.sqrt(squares.reshape(-1, len(least)).max(0)), tolerances(squares.dtype)
    # Nearly collinear columns cancel to little more than their rounding. So a rise must also be
    # large beside the barrier's own unit.
    raised = most > _LEAST_RISE * jnp.maximum(limits.cancellation * terms, 1)
    lowered = ~(least >= -limits.unchanged_margin * terms)
    return raised & (rows.weight > 0), lowered & (rows.weight > 0)


def largest_by_column(theta: Theta) -> Array:
    return jnp.abs(theta) if theta.ndim == 1 else jnp.abs(theta).max(0)
