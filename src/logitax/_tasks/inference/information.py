"""Inverting the Hessian where it has an inverse, and naming the coefficients where it has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.devices import vary_like
from ..._core.exact import add_to_last
from ..._core.tolerances import tolerances
from ..._core.transforms import is_traced
from ..._core.whitening import inverse_near, log_det_near, whiten
from ..._designs import Block, Span
from ..._newton import curvature_at, multiply_loss
from ..._objective import Objective, Problem, Rows
from ..._penalties import Theta
from .factor import Factor, rounding_of
from .fitted import Fitted, combine, in_batches, matmul
from .levels import Images, Levels, Pair

NEGLIGIBLE_PROBABILITY = 1e-6  # A fit leaves a separated pair far less than this.
_LEAK = 100  # Roundings of its length, by which an eigenvector may be off.
_MASK = -1e4  # An offset that leaves a class no probability in any dtype.


class Basis(NamedTuple):
    """Directions in the coefficients, in which the Hessian is the identity.

    Attributes:
        vectors: zero where the Hessian is flat.
        contrasts: the same less any shift of all classes that the loss ignores. Under a weak
            penalty that shift is so long that a difference of the vectors would lose the rest.
        flat: the other directions, and zero where `is_used`.
        log_volume: the log determinant of all the directions that are used.
        rotation: as in `Whitening`; None once the directions have been turned or added to.
        levels: the directions of an eliminated factor. Only then have any a derivative.
    """

    vectors: Float[Array, "size *shape"]
    contrasts: Float[Array, "size *shape"]
    is_used: Bool[Array, " size"]
    flat: Float[Array, "size *shape"]
    log_volume: Any = None
    rotation: Any = None
    levels: Levels | None = None

    @property
    def rank(self) -> Array:
        return self.is_used.sum(dtype=jnp.int32) + (self.levels.rank if self.levels else 0)

    @property
    def flatness(self) -> Float[Array, " size"]:
        """One for a flat direction. For the others, minus the squared share that leaks into those.

        A flat vector is as long as `whiten` allows, and is off by eps times that.
        """
        limits = tolerances(self.flat.dtype)
        leak = (_LEAK * limits.eps) ** 2 / limits.eigenvalue_floor
        return jnp.where(self.is_used, -leak, 1).astype(self.flat.dtype)


class Information(NamedTuple):
    """The Hessian of the mean objective at a fit. The matrices are in the `basis`.

    Attributes:
        objective: in the limit, if the data are separated.
        data: the loss's part of the `hessian`.
    """

    objective: Objective
    theta: Theta
    basis: Basis
    hessian: Float[Array, "size size"]
    inverse: Float[Array, "size size"]
    data: Float[Array, "size size"]

    @property
    def log_det(self) -> Float[Array, ""]:
        """In the solver's coordinates, if it `is_complete`."""
        identity = jnp.diag(self.basis.is_used).astype(self.hessian.dtype)
        return log_det_near(identity, self.hessian) - 2 * self.basis.log_volume

    @property
    def effective_size(self) -> Float[Array, ""]:
        levels = self.basis.levels
        return (self.inverse * self.data).sum() + (levels.of_data if levels else 0)

    def is_complete(self, fitted: Fitted, size: Any) -> Bool[Array, ""]:
        """Whether it is that of a finite optimum, and has curvature in `size` directions."""
        runs_off = fitted.separated | fitted.survey.lacks_class
        return (self.basis.rank == size) & ~(is_void(fitted) | runs_off)

    def factor(self, middle: Array, rounding: Any = 0.0, of_levels: Any = 1.0) -> Factor:
        """For the covariance `middle` in the basis, less any shift that changes no probability.

        `of_levels` is the variance along each direction of an eliminated factor; None if unknown.
        """
        (center, scale), basis = self.objective.design.frame, self.basis
        vectors = (basis.contrasts + basis.flat).reshape(len(middle), -1, len(scale)) / scale
        rounding += rounding_of(middle, tolerances(middle.dtype).eps)
        center = center[: len(center) - self.objective.use_bias]
        present = self.objective.loss.without_absent(jnp.ones_like(vectors[0, :, 0]))
        factor = Factor(center, vectors, middle, jnp.asarray(rounding), basis.flatness, present)
        if (levels := basis.levels) is None:
            return factor
        own, unknown = levels.contrasts.reshape(-1, *vectors.shape[1:]), levels.is_unknown
        if of_levels is None:
            own, unknown, of_levels = own[:0], unknown | (own != 0).any((0, 1)), 1.0
        return factor._replace(
            levels=own * of_levels**0.5, unknown_levels=unknown.astype(own.dtype)
        )


def invert(objective: Objective, theta: Theta, basis: Basis, problem: Problem) -> Information:
    # In this basis the Hessian is the identity, to rounding. Redoing it brings in derivatives.
    data, penalty = hessian_parts(objective, theta, basis.vectors, basis.contrasts, problem)
    inverse = inverse_near(jnp.diag(basis.is_used).astype(data.dtype), data + penalty)
    return Information(objective, theta, basis, data + penalty, inverse, data)


def information_of(fitted: Fitted, eliminated: Span | None = None) -> Information:
    objective, theta, problem = in_the_limit(fitted), fitted.theta, fitted.problem
    return invert(objective, theta, whitening_basis(objective, theta, problem, eliminated), problem)


def report_unidentified(asker: str, is_identified: Bool[Array, ""]) -> None:
    if not is_traced(is_identified) and not is_identified:
        raise ValueError(
            f"{asker} needs every coefficient to be identified, but some are collinear, empty or "
            "separated, and no penalty holds them. `summary` shows which. Drop them, or fit with "
            "`l2` or a `Prior`."
        )


def images_at(objective: Objective, theta: Theta, problem: Problem) -> Images:
    curvature = curvature_at(objective, theta)
    return lambda vectors, contrasts: (
        in_batches(lambda vector: objective.penalty.curve(theta, vector), vectors, problem),
        in_batches(lambda vector: multiply_loss(objective, curvature, vector), contrasts, problem),
    )


def gram(
    product: Callable[[Theta], Theta], vectors: Array, problem: Problem
) -> Float[Array, "q q"]:
    """A symmetric operator in the basis `vectors`."""
    return _symmetric(vectors, in_batches(product, vectors, problem))


def _symmetric(vectors: Array, images: Array) -> Float[Array, "q q"]:
    """Of each two vectors, the longer went through the rows, where it cancelled before any sum."""
    flat = vectors.reshape(len(vectors), -1)
    matrix, length = matmul(images.reshape(flat.shape), flat.T), (flat * flat).sum(1)
    return (matrix + matrix.T + jnp.sign(length[:, None] - length) * (matrix - matrix.T)) / 2


def hessian_parts(
    objective: Objective, theta: Theta, vectors: Array, contrasts: Array, problem: Problem
) -> tuple[Array, Array]:
    """The loss's Hessian and the penalty's, in a basis."""
    of_penalty, of_loss = images_at(objective, theta, problem)(vectors, contrasts)
    return _symmetric(contrasts, of_loss), _symmetric(vectors, of_penalty)


def whitening_basis(
    objective: Objective, theta: Theta, problem: Problem, eliminated: Span | None = None
) -> Basis:
    fixed = lax.stop_gradient((objective, theta))
    reflect, is_shift = _separate_the_shift(*fixed)
    is_pinned = is_shift & objective.idle_shifts(theta)  # By the convention of a zero mean.

    def directions(rows: Array) -> Pair:
        rows = rows.reshape(-1, *theta.shape).astype(theta.dtype)
        return reflect(jnp.where(is_pinned, 0, rows)), reflect(jnp.where(is_shift, 0, rows))

    def whitened(span: Callable[[Array], Pair], like: Array, among: Any, **known: Any) -> Basis:
        def hessian_in(basis: Array) -> Array:
            return jnp.add(*hessian_parts(*fixed, *span(basis.T), problem))

        found = whiten(hessian_in, like, **known)
        # A weak penalty makes a shift so long that its rounding would pass for part of a flat one.
        shares = jnp.abs(found.flat.T * found.sizes)
        is_rounding = shares < _LEAK * tolerances(shares.dtype).eps * shares.max(1, keepdims=True)
        is_rounding &= jnp.broadcast_to(is_shift, theta.shape).ravel()[among]
        flat = span(jnp.where(is_rounding, 0, found.flat.T))[0]
        return Basis(*span(found.unit.T), ~found.is_flat, flat, found.log_volume, found.rotation)

    if eliminated is None:
        blur = fixed[0].penalty.blur(fixed[1])
        blur = None if blur is None else blur.ravel()
        return whitened(directions, fixed[1].ravel(), ..., blur=blur)

    k, p = theta.size // theta.shape[-1], theta.shape[-1]
    is_level = np.isin(np.arange(p), eliminated.columns)
    images = images_at(objective, theta, problem)
    levels = Levels.of(directions(jnp.eye(k, dtype=bool)[..., None] & is_level), images)

    def make_conjugate(pair: Pair, _: None) -> tuple[Pair, Array]:
        found = images_at(*fixed, problem)(*pair)
        diagonal = (pair[0] * found[0] + pair[1] * found[1]).reshape(len(pair[0]), -1).sum(1)
        return lax.stop_gradient(levels).conjugate(pair, found), diagonal

    # Twice, so that a column which the levels explain is left with no more than rounding.
    others = np.flatnonzero(np.tile(~is_level, k)).astype(np.int32)[:, None]
    start = vary_like(directions(others == jnp.arange(k * p, dtype=jnp.int32)), fixed)
    pair, (diagonal, _) = lax.scan(make_conjugate, start, length=2)
    sizes = jnp.where(diagonal > 0, jnp.sqrt(diagonal), 1)
    basis = whitened(
        lambda rows: (combine(rows, pair[0]), combine(rows, pair[1])),
        sizes,
        others[:, 0],
        sizes=sizes,
    )
    vectors, contrasts = levels.conjugate(basis[:2], images(*basis[:2]))  # For the derivatives.
    log_volume = basis.log_volume + levels.log_volume
    return Basis(vectors, contrasts, basis.is_used, basis.flat, log_volume, levels=levels)


def reporter(objective: Objective, theta: Theta, reference: int | None) -> Callable[[Array], Array]:
    """Softmax coefficients against a class, or else with a zero mean where nothing fixes that."""
    objective, theta = lax.stop_gradient((objective, theta))

    def report(coefficients: Theta) -> Float[Array, "... p"]:
        if reference is not None:
            return jnp.delete(coefficients - coefficients[reference], reference, 0)
        balanced = objective.loss.balance(coefficients)
        return jnp.where(objective.idle_shifts(theta), balanced, coefficients)

    return report


def unidentified(fitted: Fitted, basis: Basis, reference: int | None = None) -> Bool[Array, "..."]:
    """The reported coefficients that the data do not determine."""
    objective, theta = lax.stop_gradient((fitted.objective(), fitted.theta))
    is_absent = objective.loss.without_absent(jnp.ones_like(theta)) == 0
    if reference is not None:
        is_absent = jnp.delete(is_absent | is_absent[reference], reference, 0)
    return _moved_by(objective, basis, reporter(objective, theta, reference)) | is_absent


def is_void(fitted: Fitted) -> Bool[Array, ""]:
    """Whether nothing at all is known. Only the log loss has a known limit under separation."""
    lacks_limit = fitted.separated & (not fitted.problem.likelihood.is_log_loss)
    return ~fitted.valid | fitted.survey.has_one_class | lacks_limit


def _moved_by(
    objective: Objective, basis: Basis, report: Callable[[Array], Array]
) -> Bool[Array, "..."]:
    """The reported coefficients that change along a flat direction. Their terms may cancel."""
    (center, scale), slight = objective.design.frame, tolerances(basis.flat.dtype).slight_share

    def is_moved(changes: Array, terms: Array) -> Array:
        terms = terms.max(1, keepdims=True) if objective.loss.by_class else terms
        return combine(basis.flatness, changes**2) > slight**2 * (terms**2).sum(0)

    # The bias takes up each weight times its column's centre, which would magnify mere rounding.
    flat, others = basis.flat / scale, basis.contrasts / scale
    in_column = is_moved(flat + others, 0 * flat).reshape(-1, len(scale)).any(0)
    flat = jnp.where(in_column, flat, 0)
    changes = jax.vmap(report)(objective.to_user(flat * scale) + others)
    return is_moved(changes, add_to_last(jnp.abs(flat), jnp.abs(flat * center).sum(-1)))


def in_the_limit(fitted: Fitted) -> Objective:
    """Under separation, the objective once the separated pairs have lost all their probability.

    What is left of it at the fit depends on the dtype, and would pass for information.
    """
    objective, theta, likelihood = fitted.objective(), fitted.theta, fitted.loss.log_loss
    if not objective.loss.is_log_loss:
        return objective

    def visit(block: Block, rows: Rows) -> tuple[tuple[()], Array]:
        targets = likelihood.targets(rows.y)
        p = jax.nn.softmax(likelihood.pair_logits(rows.logits(block, theta)), axis=0)
        change = likelihood.pair_logits(block.times(fitted.direction))
        runs_off = (p < NEGLIGIBLE_PROBABILITY) | ((targets * change).sum(0) - change > 1)
        push = jnp.where(fitted.separated & runs_off & (targets == 0), _MASK, 0).astype(p.dtype)
        return (), push if likelihood.shape else push[1] - push[0]

    push = lax.stop_gradient(objective.design.scan(visit, objective.rows)[1])
    offset = objective.rows.offset
    return objective.replace(
        rows=objective.rows._replace(offset=push if offset is None else offset + push)
    )


def _separate_the_shift(
    objective: Objective, theta: Theta
) -> tuple[Callable[[Array], Array], Bool[Array, "..."]]:
    """A reflection of the classes that makes one the shift of all, and a mask of that one."""
    if not objective.loss.by_class:
        return lambda rows: rows, jnp.bool_(False)
    ones = objective.loss.without_absent(jnp.ones(len(theta), theta.dtype))
    is_shift = jnp.arange(len(theta)) == ones.argmax()
    normal = ones * lax.rsqrt(ones.sum()) + is_shift
    mirror = (
        jnp.eye(len(theta), dtype=theta.dtype) - 2 * jnp.outer(normal, normal) / (normal**2).sum()
    )
    is_ignored = jnp.abs(objective.loss.balance(ones)).max() < 0.5
    return lambda rows: matmul(mirror, rows), (is_shift & is_ignored)[:, None]
