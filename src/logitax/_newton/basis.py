"""The Newton step of a smooth objective, in a basis that the last step has made well conditioned.

Summing a Hessian squares the columns' condition number, so float32 would lose any combination that
cancels to less than 3e-4. Here the last Cholesky factor is the basis of the next sum. Columns are
then combined before they are squared, and cancel to their own rounding. It is the repetition that
makes Cholesky QR stable (Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa, 2020).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.kernels import combine, contract, diagonal_of, identity, pair, totals, unfused
from .._core.tolerances import tolerances
from .._designs import Block, square
from .._objective import Objective, Point, Rows, Survey
from .._penalties import Theta
from .hessian import inner_products, loss_matrix, penalty_in
from .linear import inverse_cholesky

Basis = Float[Array, "q *shape"]
PerVector = Float[Array, " q"]

_NULL = 3  # A combination that cancels to this many roundings of its terms counts as zero.
_DOUBTFUL = 30  # Below this many, a gradient that may be rounding would make an enormous step.
_ROUGH = 1000  # Below this many, one whose curvature has soared was a dependence last turn.
_SOARED = 100  # That curvature. The last turn scaled each vector to have one.
_MOST_JITTER = 0.02  # The share by which jitter may change a step that counts as exact.
_LEAST_CURVATURE = 1e-8  # Of the slope. A saturated row has none, and would step without end.
_MOST_CANCELLATION = 1e5  # Squared. With more, a step's logits are too rough to prove existence.
_SETTLED_GROWTH = 2  # A vector whose squared length grows by less in a turn has stopped changing.
_LEAST_GROWTH = 16  # The jitter's effect is taken as at least this many times the jitter.
_LARGEST_COLUMN = 1.5  # A power of 1 / eps. Its rounding is then a fiftieth of a typical entry.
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


class _Measures(NamedTuple):
    """What the rows say of each vector. A row's *mass* is its curvature plus its slope's size.

    Attributes:
        gram: the loss's Hessian in the basis.
        slope: the loss's.
        noise: the rounding in that slope.
        size: the squared change of the logits, summed with the rows' masses.
        blur: the size that one rounding of each term would make alone.
        length: the squared norm.
        moves: positive if any logit has a term from it.
        columns: for each coefficient, the size of a unit step in it.
    """

    gram: Float[Array, "q q"]
    slope: PerVector
    noise: PerVector
    size: PerVector
    blur: PerVector
    length: PerVector
    moves: PerVector
    columns: Float[Array, " coefficients"]

    @property
    def is_real(self) -> Bool[Array, " q"]:
        """False for an exact dependence between columns."""
        return self.size > _NULL**2 * self.blur


class _Model(NamedTuple):
    """The objective's quadratic model in the basis, less what can only be rounding.

    Attributes:
        slack: the part of the loss's slope that was taken for rounding, or is unknown.
        is_linked: whether the loss's curvature couples a vector with the others.
        masses: the `columns` of `_Measures`, with a floor.
        is_free: whether a vector's whole curvature is below the rounding in the penalty's.
        is_lost: whether it is no dependence for all that, so that damping holds back a real step.
        hidden: the decrement of a weak ridge along it, which that damping hides.
        damping: its part of the `matrix`, if any.
    """

    matrix: Float[Array, "q q"]
    slope: PerVector
    slack: PerVector
    is_linked: Bool[Array, " q"]
    masses: Float[Array, " coefficients"]
    is_free: Any = False
    is_lost: Any = False
    hidden: Any = 0
    damping: Any = None


def first_basis(objective: Objective, theta: Theta, for_a_search: bool = False) -> Basis:
    """The coordinates, but that a softmax's last class gives its place to the shift of all."""
    basis = identity(theta.size).reshape(-1, *theta.shape)
    if theta.ndim == 1:
        return jnp.asarray(basis.astype(theta.dtype))
    (k, p), penalty = theta.shape, objective.penalty
    shifted: Any = np.ones(k, bool)
    if penalty.smooth:  # Dragged along, an absent class would stay where such a term is flat.
        shifted = objective.loss.without_absent(jnp.ones(k, theta.dtype)) > 0
    is_last = (shifted & (shifted[::-1].cumsum()[::-1] == 1)).repeat(p)[:, None, None]
    basis = basis | (is_last & shifted[:, None] & basis.any(1, keepdims=True))
    if for_a_search and penalty.smooth and all(term.is_shared for term in penalty.smooth):
        # A flat direction stays so without its shift, which would only drift and blur the rest.
        basis = basis & ~is_last
    elif _weighs_shifts(objective):
        # Scaled up, a shift that nothing sees would pass for a direction by its rounding alone.
        basis = basis & (~is_last | (penalty.stiffness(theta) != 0).any(0))
    return jnp.asarray(basis.astype(theta.dtype))


def _weighs_shifts(objective: Objective) -> bool:
    """Whether quadratic terms decide the shift of all classes, which the loss does not see."""
    terms, loss = objective.penalty.smooth, objective.loss
    return bool(terms and loss.by_class and loss.is_log_loss) and all(t.is_quadratic for t in terms)


def _contrasts(objective: Objective, basis: Basis) -> Basis:
    return jnp.moveaxis(objective.loss.balance(jnp.moveaxis(basis, 0, -1)), -1, 0)


def _loss_part(objective: Objective, point: Point, basis: Basis) -> Basis:
    """A weak penalty makes a shift long. Its rounding in the logits would swamp that penalty.

    The move of a class that hardly curves is long too, so the others must take no share of it.
    """
    if not _weighs_shifts(objective):
        return basis
    return jax.vmap(objective.loss.balance_by, (0, None))(basis, point.variance[:, None])


def step_in_basis(
    objective: Objective,
    survey: Survey,
    point: Point,
    basis: Basis,
    jitter: Float[Array, ""],
    sampled: Bool[Array, ""] | None,
) -> BasisStep:
    """If it is `sampled`, the sample's curvature stands in for that of all rows."""
    theta, q, limits = point.theta, len(basis), tolerances(point.theta.dtype)
    measures = _measure(objective, survey, point, basis, sampled)
    model = _model(objective, survey, theta, basis, measures)
    matrix, slope, slack, is_linked, masses, is_free, is_lost, hidden, damping = model
    is_real = measures.is_real

    # Factorise, with each vector scaled to a curvature of one.
    own, size = diagonal_of(matrix), jnp.where(is_real, measures.size, 0)
    least = jnp.maximum(_LEAST_CURVATURE * size, (_LEAST_CURVATURE * slope) ** 2)
    diagonal, is_held_back = jnp.maximum(own, least), (own < least) & (slope != 0)
    if not objective.is_convex:  # Its curvature may cancel, so the jitter must cover a rounding.
        diagonal = jnp.where(own > 0, own + limits.eps / limits.first_jitter * size, size - own)
        diagonal += least
    is_used = diagonal > 1e3 * jnp.finfo(theta.dtype).tiny * measures.length
    unit = jnp.where(is_used, lax.rsqrt(diagonal), 0)
    own = 1 if objective.is_convex else jnp.where(is_used, own * unit * unit, 1)
    inverse = inverse_cholesky(jnp.where(identity(q), own + jitter, matrix * unit * unit[:, None]))
    failed = jnp.isnan(inverse[-1, -1])
    inverse = jnp.where(failed, identity(q).astype(theta.dtype), inverse)

    # In the new basis, see which directions the factor has resolved.
    vectors = contract("ab,bp->ap", inverse * jnp.where(is_used, unit, 1), basis.reshape(q, -1))
    in_logits = _loss_part(objective, point, vectors.reshape(basis.shape)).reshape(q, -1)
    parts = inverse * unit * slope, inverse * inverse, in_logits * in_logits * measures.columns
    half, growth, cancellation, flatness = totals(*parts, vectors * vectors * masses, axis=-1)
    is_resolved = ~failed & (is_linked == is_real) & (limits.first_jitter * growth < _MOST_JITTER)
    # A vector that cancels far and is still changing may be a dependence, and gets no step.
    most = jnp.where(
        growth * own < _SETTLED_GROWTH, (_DOUBTFUL * limits.eps) ** -2, 10 / limits.eps
    )
    is_resolved &= (~is_real | (cancellation < most)) & jnp.logical_not(is_lost)
    is_flat = jnp.where(is_real, flatness > _MOST_CANCELLATION, measures.moves > 0)
    if damping is not None:  # It may hold back a fading pair, which would then seem feasible.
        (share,) = totals(contract("ab,bc->ac", inverse * unit, damping) * inverse * unit, axis=-1)
        is_flat |= is_real & (share > _MOST_JITTER)

    rounding = ((measures.noise + jnp.abs(slack)) * unit) ** 2
    # Dependences go first. The noisiest go last, so that they are mixed into no other.
    order, magnified = jnp.argsort(flatness * growth * is_real), rounding * growth
    if not objective.is_convex:
        is_held_back = jitter * growth > _MOST_JITTER
    growth = jnp.where(is_held_back, jnp.inf, growth * own - 1)
    # Growth is the curvature that a vector sheds. A dependence sheds all that the loss gave it.
    is_doubtful = (slack != 0) | (growth > diagonal_of(measures.gram) * unit * unit / 2)
    # A long step along one dependence moves others a little, whose penalty may be far stronger.
    removable = jnp.where(is_real, is_doubtful * magnified, half * half)
    removable = jnp.where(is_free, 0, removable)
    decrement, growth, rounding, removable, flat, skipped = totals(
        half * half, growth, rounding + hidden, removable, is_flat, is_real & ~is_resolved
    )
    is_resolved &= is_real | (skipped == 0)  # A dependence's part would make up for theirs.
    is_exact = jitter * jnp.maximum(growth, _LEAST_GROWTH) < _MOST_JITTER
    ordered = vectors.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return BasisStep(
        direction=combine(jnp.where(is_resolved, -half, 0), vectors).reshape(theta.shape),
        decrement=decrement,
        resolved=(skipped == 0) & is_exact & ~failed,
        conditioned=flat == 0,
        rounding=rounding,
        removable=removable,
        basis=ordered.reshape(basis.shape),
        failed=failed,
    )


def _measure(
    objective: Objective, survey: Survey, point: Point, basis: Basis, sampled: Any
) -> _Measures:
    loss, theta, q, eps = objective.loss, point.theta, len(basis), tolerances(basis.dtype).eps
    contrasts, in_logits = _contrasts(objective, basis), _loss_part(objective, point, basis)

    def visit(block: Block, rows: Rows) -> tuple:
        _, residual, variance, curvature = loss.terms(rows.logits(block, theta), rows.y)
        changes = loss.contrast(curvature, rows.y, block.times(in_logits))
        force, mass = rows.weight * residual, rows.weight * (variance + jnp.abs(residual))
        if loss.shape:  # Flattened below, where they would not be vectorised.
            force, mass = unfused(force, least=0), unfused(mass, least=0)
        gram = loss_matrix(loss, rows.weight, curvature, changes)
        slope = contract("qn,n->q", changes.reshape(q, -1), force.ravel())
        size = contract("qn,n->q", square(changes.reshape(q, -1)), mass.ravel())
        whole = None if objective.use_bias else loss.pooled(mass).sum(-1, keepdims=True)
        return gram, slope, size, block.squared().weighted_sum(pair(mass, force * force)), whole

    design = objective.design.for_width(2 * q * math.prod(loss.shape))  # Plain and weighed.
    gram, slope, *sums = design.reduce(visit, objective.rows, sampled)
    gram, size, columns, whole = objective.for_all_rows((gram, *sums), sampled)
    # The rounding of a few enormous rows must not cover what a vector does to the ordinary ones.
    # A shift of all classes does nothing to any.
    whole = columns[0, ..., -1:] if whole is None else whole
    most = jnp.where(contrasts**2 > eps * basis**2, whole * eps**-_LARGEST_COLUMN, jnp.inf)
    ordinary = jnp.minimum(columns[0], most).reshape(q, -1)
    vectors, columns = basis.reshape(q, -1), columns.reshape(2, -1)
    in_loss, moves = (each.reshape(q, -1) for each in (in_logits**2, contrasts**2 * survey.squares))
    parts = [in_loss * ordinary, in_loss * columns[1], vectors * vectors, moves]
    if sampled is not None:  # The slope is that of all rows.
        parts.append(vectors * (point.gradient - objective.penalty.smooth_gradient(theta)).ravel())
    terms, noise, length, moves, *of_all_rows = totals(*parts, axis=-1)
    slope = slope if sampled is None else jnp.where(sampled, of_all_rows[0], slope)
    blur = eps**2 * max(theta.shape[-1] / 32, 1) * terms  # Roundings add up at random.
    found = _Measures(gram, slope, noise, size, blur, length, moves, columns[0])
    return found._replace(noise=found.is_real * eps * jnp.sqrt(noise) / 2)


def _model(
    objective: Objective, survey: Survey, theta: Theta, basis: Basis, measures: _Measures
) -> _Model:
    (gram, slope, noise, size, blur, length, _, columns), is_real = measures, measures.is_real
    penalty, q, limits = objective.penalty, len(basis), tolerances(theta.dtype)
    vectors, of_penalty = basis.reshape(q, -1), penalty.smooth_gradient(theta).ravel()

    # Along an exact dependence only the penalty has a slope. Penalties differ by many decades
    # between columns, so the rounding in a strong one's entry would swamp a weak one.
    is_large = is_real[:, None] | (vectors * vectors > limits.slight_share**2 * length[:, None])
    # A smaller entry is real if the other columns could not make up for it to within rounding.
    contrasts = _contrasts(objective, basis).reshape(q, -1)
    (freedom,) = totals(jnp.where(is_real[:, None], contrasts * contrasts, 0), axis=0)
    error = blur[:, None] * freedom
    is_small = ~is_large & (vectors * vectors > _NULL**2 * error)
    entries = jnp.where(is_large | is_small, vectors, 0)
    penalised = vectors if any(term.links for term in penalty.smooth) else entries
    slack = jnp.where(size < _DOUBTFUL**2 * blur, 4 * noise, 0)
    slack = jnp.clip(slope, -slack, slack)
    # One that is barely real is known only as well as the dependence cancels, and so is its slope.
    is_doubtful = is_small & (vectors * vectors < _DOUBTFUL**2 * error)
    of_ridge = penalty.diagonal_part().smooth_gradient(theta).ravel()  # Linked slopes cancel.
    doubts = jnp.where(is_doubtful, freedom * of_ridge**2, 0)
    pull, doubt = totals(penalised * of_penalty, doubts, axis=-1)
    slope, slack = is_real * (slope - slack) + pull, slack + jnp.sqrt(size * doubt)

    # Where all of a column's rows have faded, a step along it is rounding even if nothing cancels.
    masses = columns + jnp.broadcast_to(survey.squares, theta.shape).ravel() / _FADED
    # A ridge far below rounding takes the exact dependences out of the other vectors, whose terms
    # would otherwise cancel for no purpose. Outliers that have faded must not make it large.
    typical = jnp.minimum(survey.squares, 1) / _FADED
    ridge = limits.eps**3 * (columns.reshape(theta.shape) + typical)
    # A dependence is long and goes first. Where the rows' curvatures have changed, its rounding may
    # pass for a direction, which would lend that length to all the others. It sits one turn out.
    is_linked = is_real & ~((diagonal_of(gram) > _SOARED) & (size < _ROUGH**2 * blur))
    matrix = jnp.where((is_linked & is_linked[:, None]) | (identity(q) & is_real), gram, 0)
    matrix += penalty_in(objective, theta, penalised.reshape(basis.shape), ridge)
    model = _Model(matrix, slope, slack, is_linked, masses)
    return _damped(objective, theta, basis, entries, measures, model)


def _damped(
    objective: Objective,
    theta: Theta,
    basis: Basis,
    entries: Array,
    measures: _Measures,
    model: _Model,
) -> _Model:
    """With the penalty's `blur` added along what the loss does not hold either.

    That rounding would otherwise pass for a direction of endless descent. The `entries` are those
    of the basis that are more than rounding.
    """
    penalty, limits, q = objective.penalty, tolerances(theta.dtype), len(basis)
    if (blur := penalty.blur(theta, for_a_step=True)) is None:
        return model
    # A plain mean would lend the damping of a stiffly held class to all the others.
    contrasts = jax.vmap(objective.loss.balance_by, (0, None))(basis, blur).reshape(q, -1)
    vectors, blur = basis.reshape(q, -1), blur.ravel()
    ridge = penalty.diagonal_part()
    whole, in_loss, slope, curvature = totals(
        blur * vectors**2,
        blur * contrasts**2,
        entries * ridge.smooth_gradient(theta).ravel(),
        entries**2 * (ridge.stiffness(theta) + 0 * theta).ravel(),
        axis=-1,
    )
    is_free = diagonal_of(model.matrix) < whole
    is_faint = is_free & (diagonal_of(measures.gram) < in_loss)
    flat = vectors - (measures.is_real & ~is_faint)[:, None] * contrasts
    damping = inner_products(flat * blur, flat)
    return model._replace(
        matrix=model.matrix + damping,
        damping=damping,
        is_free=is_free,
        # The blur keeps a dependence from cancelling to its last digits, but not to half of them.
        is_lost=is_faint & (measures.size * limits.eps > measures.blur),
        hidden=jnp.where(is_free & (curvature > 0), slope / curvature * slope, 0),
    )
