"""The Newton step of a smooth objective, in a basis that the last step has made well conditioned.

Summing a Hessian squares the columns' condition number, so float32 would lose any combination that
cancels to less than 3e-4. Here the last Cholesky factor is the basis of the next sum. Columns are
then combined before they are squared, and cancel to their own rounding. It is the repetition that
makes Cholesky QR stable (Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa, 2020).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.tolerances import tolerances
from .._core.transforms import combine, contract, identity, pair, totals, unfused
from .._designs import Block, square
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Theta
from .hessian import loss_matrix, penalty_in
from .linear import inverse_cholesky

Basis = Float[Array, "q *shape"]

_NULL = 3  # A combination that cancels to this many roundings of its terms counts as zero.
_DOUBTFUL = 30  # Below this many, a gradient that may be rounding would make an enormous step.
_ROUGH = 1000  # Below this many, one whose curvature has soared was a dependence last turn.
_SOARED = 100  # That curvature. The last turn scaled each vector to have one.
_MOST_JITTER = 0.02  # The share by which jitter may change a step that counts as exact.
_LEAST_CURVATURE = 1e-8  # Of the slope. A saturated row has none, and would step without end.
_MOST_CANCELLATION = 1e5  # Squared. With more, a step's logits are too rough to prove existence.
_SETTLED_GROWTH = 2  # A vector whose squared length grows by less in a turn has stopped changing.
_LEAST_GROWTH = 16  # The jitter's effect is taken as at least this many times the jitter.
_FADED = 100  # A column counts for at least its mean square over this, whatever its rows' mass.


class BasisStep(NamedTuple):
    """
    Attributes:
        resolved: whether the step is exact. If not, it keeps to the directions in which it is.
        conditioned: whether no direction is so flat that rounding could hide separation along it.
        rounding: what the rounding of the gradient may hide of the decrement.
        removable: what another turn may remove: that rounding along what may yet prove to be
            dependences, and the decrement along those that are.
    """

    direction: Theta
    decrement: Float[Array, ""]
    resolved: Bool[Array, ""]
    conditioned: Bool[Array, ""]
    rounding: Float[Array, ""]
    removable: Float[Array, ""]
    basis: Basis
    failed: Bool[Array, ""]


def first_basis(objective: Objective, theta: Theta) -> Basis:
    """The coordinates, but that a softmax's last class gives its place to the shift of all."""
    basis = identity(theta.size).reshape(-1, *theta.shape)
    if theta.ndim == 2:
        is_last = np.arange(theta.size) >= theta.size - theta.shape[1]
        basis = basis | (is_last[:, None, None] & basis.any(1, keepdims=True))
    basis = jnp.asarray(basis.astype(theta.dtype))
    if not _weighs_shifts(objective):
        return basis
    # Scaled up, a shift that nothing sees would pass for a direction by its rounding alone.
    is_penalised = (objective.penalty.stiffness(theta) != 0).any(0)
    return basis.at[-theta.shape[1] :].multiply(is_penalised)


def _weighs_shifts(objective: Objective) -> bool:
    """Whether quadratic terms decide the shift of all classes, which the loss does not see."""
    terms, loss = objective.penalty.smooth, objective.loss
    return bool(terms and loss.by_class and loss.is_log_loss) and all(t.is_quadratic for t in terms)


def _contrasts(objective: Objective, basis: Basis) -> Basis:
    return jnp.moveaxis(objective.loss.balance(jnp.moveaxis(basis, 0, -1)), -1, 0)


def _loss_part(objective: Objective, basis: Basis) -> Basis:
    """A weak penalty makes a shift long. Its rounding in the logits would swamp that penalty."""
    return _contrasts(objective, basis) if _weighs_shifts(objective) else basis


def step_in_basis(
    objective: Objective,
    survey: Survey,
    point: Point,
    basis: Basis,
    jitter: Float[Array, ""],
    sampled: Bool[Array, ""] | None,
) -> BasisStep:
    """If it is `sampled`, the sample's curvature stands in for that of all rows."""
    loss, penalty, theta = objective.loss, objective.penalty, point.theta
    q, limits = len(basis), tolerances(theta.dtype)

    contrasts, in_logits = _contrasts(objective, basis), _loss_part(objective, basis)

    def visit(block: Block, rows: Rows) -> tuple[Array, ...]:
        _, residual, variance, curvature = loss.terms(rows.logits(block, theta), rows.y)
        changes = loss.contrast(curvature, rows.y, block.times(in_logits))
        # A row matters as far as it has curvature or slope.
        force, mass = rows.weight * residual, rows.weight * (variance + jnp.abs(residual))
        if loss.shape:  # Flattened below, where they would not be vectorised.
            force, mass = unfused(force, least=0), unfused(mass, least=0)
        gram = loss_matrix(loss, rows.weight, curvature, changes)
        slope = contract("qn,n->q", changes.reshape(q, -1), force.ravel())
        size = contract("qn,n->q", square(changes.reshape(q, -1)), mass.ravel())
        return gram, slope, size, block.squared().weighted_sum(pair(mass, force * force))

    design = objective.design.for_width(2 * q * math.prod(loss.shape))  # Plain and weighed.
    gram, slope, size, columns = design.reduce(visit, objective.rows, sampled)
    gram, size, columns = objective.for_all_rows((gram, size, columns), sampled)
    vectors, of_penalty = basis.reshape(q, -1), penalty.smooth_gradient(theta).ravel()
    squares, columns = vectors * vectors, columns.reshape(2, -1)
    in_loss, moves = (each.reshape(q, -1) for each in (in_logits**2, contrasts**2 * survey.squares))
    of_all_rows = () if sampled is None else (vectors * (point.gradient.ravel() - of_penalty),)
    terms, noise, length, moves, *of_all_rows = totals(
        in_loss * columns[0], in_loss * columns[1], squares, moves, *of_all_rows, axis=-1
    )
    if sampled is not None:
        slope = jnp.where(sampled, of_all_rows[0], slope)
    blur = limits.eps**2 * max(theta.shape[-1] / 32, 1) * terms  # Roundings add up at random.
    is_real = size > _NULL**2 * blur

    # Along an exact dependence only the penalty has a slope. Penalties differ by many decades
    # between columns, so the rounding in a strong one's entry would swamp a weak one.
    is_entry = is_real[:, None] | (squares > limits.slight_share**2 * length[:, None])
    is_entry |= penalty.reaches_bias or not penalty.is_diagonal  # Linked weights need them all.
    noise = is_real * limits.eps * jnp.sqrt(noise) / 2
    slack = jnp.where(size < _DOUBTFUL**2 * blur, 4 * noise, 0)
    slack = jnp.clip(slope, -slack, slack)
    penalised = jnp.where(is_entry, vectors, 0)
    slope = is_real * (slope - slack) + totals(penalised * of_penalty, axis=-1)[0]

    # Where all of a column's rows have faded, a step along it is rounding even if nothing cancels.
    masses = columns[0] + jnp.broadcast_to(survey.squares, theta.shape).ravel() / _FADED
    # A ridge far below rounding takes the exact dependences out of the other vectors, whose terms
    # would otherwise cancel for no purpose.
    ridge = limits.eps**3 * masses.reshape(theta.shape)
    # A dependence is long and goes first. Where the rows' curvatures have changed, its rounding may
    # pass for a direction, which would lend that length to all the others. It sits one turn out.
    of_loss = gram.ravel()[:: q + 1]
    is_linked = is_real & ~((of_loss > _SOARED) & (size < _ROUGH**2 * blur))
    matrix = jnp.where((is_linked & is_linked[:, None]) | (identity(q) & is_real), gram, 0)
    matrix += penalty_in(objective, theta, penalised.reshape(basis.shape), ridge)
    own, size = matrix.ravel()[:: q + 1], jnp.where(is_real, size, 0)
    least = jnp.maximum(_LEAST_CURVATURE * size, (_LEAST_CURVATURE * slope) ** 2)
    diagonal = jnp.maximum(own, least) if objective.is_convex else jnp.abs(own) + size + least
    is_held_back = (own < least) & (slope != 0) & objective.is_convex
    is_used = diagonal > 1e3 * jnp.finfo(theta.dtype).tiny * length
    unit = jnp.where(is_used, lax.rsqrt(diagonal), 0)
    own = 1 if objective.is_convex else jnp.where(is_used, own * unit * unit, 1)
    inverse = inverse_cholesky(jnp.where(identity(q), own + jitter, matrix * unit * unit[:, None]))
    failed = jnp.isnan(inverse[-1, -1])
    inverse = jnp.where(failed, identity(q).astype(theta.dtype), inverse)

    vectors = contract("ab,bp->ap", inverse * jnp.where(is_used, unit, 1), vectors)
    in_logits = _loss_part(objective, vectors.reshape(basis.shape)).reshape(q, -1)
    parts = inverse * unit * slope, inverse * inverse, in_logits * in_logits * columns[0]
    half, growth, cancellation, flatness = totals(*parts, vectors * vectors * masses, axis=-1)
    is_resolved = ~failed & (is_linked == is_real) & (limits.first_jitter * growth < _MOST_JITTER)
    # A vector that cancels far and is still changing may be a dependence, and gets no step.
    most = jnp.where(growth < _SETTLED_GROWTH, (_DOUBTFUL * limits.eps) ** -2, 10 / limits.eps)
    is_resolved &= ~is_real | (cancellation < most)
    is_flat = jnp.where(is_real, flatness > _MOST_CANCELLATION, moves > 0)
    rounding = ((noise + jnp.abs(slack)) * unit) ** 2
    # Dependences go first. The noisiest go last, so that they are mixed into no other.
    order, magnified = jnp.argsort(flatness * growth * is_real), rounding * growth
    growth = jnp.where(is_held_back, jnp.inf, growth - 1)
    # Growth is the curvature that a vector sheds. A dependence sheds all that the loss gave it.
    is_doubtful = (slack != 0) | (growth > of_loss * unit * unit / 2)
    # A long step along one dependence moves others a little, whose penalty may be far stronger.
    removable = jnp.where(is_real, is_doubtful * magnified, half * half)
    decrement, growth, rounding, removable, flat, skipped = totals(
        half * half, growth, rounding, removable, is_flat, is_real & ~is_resolved
    )
    is_resolved &= is_real | (skipped == 0)  # A dependence's part would make up for theirs.
    is_exact = jitter * jnp.maximum(growth, _LEAST_GROWTH) < _MOST_JITTER
    return BasisStep(
        direction=combine(jnp.where(is_resolved, -half, 0), vectors).reshape(theta.shape),
        decrement=decrement,
        resolved=(skipped == 0) & is_exact & ~failed,
        conditioned=flat == 0,
        rounding=rounding,
        removable=removable,
        basis=vectors.at[order]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
        .reshape(basis.shape),
        failed=failed,
    )
