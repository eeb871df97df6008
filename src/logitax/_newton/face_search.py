"""The Newton step under a penalty that is known only through its proximal map.

A proximal gradient method with one step length crawls on unscaled columns. So here two kinds of
Newton step alternate, and neither depends on the columns' scales. One minimises the augmented
Lagrangian, which is convex and smooth, and so finds a face from anywhere. The other solves on that
face, and moves the subgradient up the Lagrangian's dual. The first is that of Li, Sun and Toh
(2018) for the lasso.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._core.control import select, while_loop
from .._core.tolerances import tolerances
from .._objective import Point, Survey
from .._penalties import Theta
from .along_step import first_zero
from .face import Face
from .hessian import Hessian
from .lasso_step import find_face
from .linear import Solution

_FEWEST_SOLVES, _MOST_SOLVES = 3, 500
_NEARNESS_PER_SOLVE = 32  # One more, for each such factor by which the rough step is short.
# Steps of `prox`, over a coefficient's curvature. At one, it would be a coordinate's Newton step.
_SHORT_STEP, _LONG_STEP = 0.1, 32
_LEAST_CURVATURE = 1e-6  # Of the objective, and of a column's mean square.
_SLOPE_ROUNDINGS = 32  # By which a step may seem to climb.
_ROUGHEST = 1e-2  # The forcing term: the residual's squared size, as a share of the decrement.
_TIGHTENING, _TIGHTEST = 0.25, 1e-4  # The factor on it after each solve, and after all of them.
_UNBOUNDED = 100  # A decrement of this many objectives shows a face without a minimum.
_REACH = 10  # The longest move, in units of the largest coefficient.
_DAMPING_FACTOR, _MOST_DAMPING = 10, 1e-2  # Up and down, as in Marquardt (1963).
_MOST_CANCELLATION = 10  # The last solve's decrement, over the whole step's energy.
_CONCEDED = 2e-4  # Of the default tolerance for each solve, and so a tenth of it after the most.


class _State(NamedTuple):
    theta: Theta  # Need not meet a constraint yet.
    subgradient: Theta
    steps: Theta
    on_face: Bool[Array, ""]  # Whether the next solve keeps to the face.
    damping: Float[Array, ""]
    error: Float[Array, ""]  # Of the pair, in the objective's units; infinite until it is solved.
    size: Float[Array, ""]  # The decrement that the last solve's tolerance went by.
    solves: Int[Array, ""]

    @property
    def face(self) -> Face:
        return Face(self.theta + self.steps * self.subgradient, self.steps)


class ProxStep(NamedTuple):
    solution: Solution
    kinked: Float[Array, ""]  # A bound on the kinked part's change along the step.
    face: Face
    size: Float[Array, ""]  # As in `_State`.
    solves: Int[Array, ""]


def step_by_prox(
    hessian: Hessian,
    survey: Survey,
    point: Point,
    tolerance: Callable[[Array], Array],
    enabled: Bool[Array, ""],
) -> ProxStep:
    search = _Search(hessian, survey, point, tolerance, enabled)
    penalty, zero = search.penalty, jnp.zeros_like(point.value)
    rough, gradient = find_face(
        hessian, point, 1 / penalty.admissible(1 / search.curvature), enabled
    )
    theta = point.theta + rough
    subgradient = jnp.where(hessian.objective.is_free_bias, 0, -gradient)
    if search.takes_any_steps:  # That was nearly right. A short step makes it a true pair.
        short = _SHORT_STEP / search.curvature
        theta, subgradient = Face(theta + short * subgradient, short).split(penalty)
    if search.takes_any_steps and hessian.matrix is None:
        # Far from the optimum a face may have more directions than there are rows, and no minimum.
        # The rough step then does as well, so a search gets more solves as that step shortens.
        nearness = jnp.sqrt(point.size / search.energy(point.theta + rough, gradient))
        search.most_solves = jnp.fmin(_FEWEST_SOLVES + nearness / _NEARNESS_PER_SOLVE, _MOST_SOLVES)
    steps = search.steps(theta, subgradient * (theta != 0))
    on_face = jnp.bool_(search.takes_any_steps)
    first = _State(theta, subgradient, steps, on_face, zero, zero + jnp.inf, zero, jnp.int32(0))
    end = while_loop(search.unfinished, search.advance, first, enabled)

    solved, (theta, subgradient) = end.error < jnp.inf, end.face.split(penalty)
    # The error allowed grows with the step, so a search can end on one that climbs past rounding.
    slope = ((point.gradient + subgradient) * (theta - point.theta)).sum()
    solved &= ~(slope > _SLOPE_ROUNDINGS * search.eps * point.size)
    step = jnp.where(solved, theta - point.theta, rough)
    # By convexity the subgradient bounds the change too, and it has none of the values' rounding.
    supported = jnp.where(solved, (subgradient * step).sum(), jnp.inf)
    kinked = jnp.minimum(penalty.kinked_change(point.theta, step), supported)
    decrement = jnp.abs((point.gradient * step).sum() + kinked) + jnp.where(solved, end.error, 0)
    if hessian.objective.loss.by_class:  # On a large column, a shift is too flat for any solve.
        target = point.theta + step
        shift = hessian.objective.best_shift(target) - target
        of_kinked = penalty.kinked_change(target, shift)
        gain = -of_kinked - (penalty.smooth_gradient(target + shift / 2) * shift).sum()
        shifted = step + shift, kinked + of_kinked, decrement + 2 * gain
        step, kinked, decrement = select(gain > 0, shifted, (step, kinked, decrement))
    return ProxStep(Solution(step, decrement, solved), kinked, end.face, end.size, end.solves)


class _Search:
    def __init__(
        self,
        hessian: Hessian,
        survey: Survey,
        point: Point,
        tolerance: Callable[[Array], Array],
        enabled: Bool[Array, ""],
    ):
        self.hessian, self.point, self.tolerance, self.enabled = hessian, point, tolerance, enabled
        self.penalty, self.eps = hessian.objective.penalty, tolerances(point.theta.dtype).eps
        self.most_solves: Array | int = _MOST_SOLVES
        self.takes_any_steps = bool(
            self.penalty.proximal and self.penalty.proximal.penalty.takes_step_per_weight
        )
        # Not zero even for an empty or a saturated column, since steps go as one over it. But a
        # mean square far above one is that of outliers, and so short a step would lose the slope.
        least = _LEAST_CURVATURE * point.size * jnp.clip(survey.squares, _LEAST_CURVATURE, 1)
        self.curvature = jnp.maximum(hessian.diagonal, least)

    def steps(self, theta: Theta, slope: Theta) -> Theta:
        """If all weights share one step, it is the one that rounds away least.

        The sum `theta + steps * slope` loses the slope if steps are short, and theta if they are
        long. A slope needs no more than the square root of the dtype's precision.
        """
        penalty, root = self.penalty, jnp.sqrt(self.curvature)
        if self.takes_any_steps:
            # Long, so that J still shows a weak penalty's curvature. Where weights cancel, a slope
            # may be gained over their whole length, so its rounding times that must be slight.
            return jnp.maximum(_LONG_STEP / self.curvature, theta * theta / self.point.size / 4)
        of_theta = penalty.admissible(jnp.abs(theta) / root, longest=True)
        of_slope = penalty.admissible(1 / (jnp.abs(slope) * root + 1e-20))
        enough = 100 * jnp.sqrt(self.eps / self.point.size) * of_theta
        steps = jnp.minimum(enough, jnp.sqrt(of_theta) * jnp.sqrt(of_slope))
        return jnp.maximum(steps, penalty.admissible(_SHORT_STEP / self.curvature))

    def unfinished(self, s: _State) -> Bool[Array, ""]:
        going = (s.error == jnp.inf) & (s.solves < self.most_solves)
        return self.enabled & going & jnp.isfinite(s.theta).all()

    def advance(self, s: _State) -> _State:
        hessian, point, penalty, face = self.hessian, self.point, self.penalty, s.face
        (projected, subgradient), root = face.split(penalty), jnp.sqrt(s.steps)
        jacobian, base = face.jacobian(penalty), jnp.where(s.on_face, projected, s.theta)
        gradient = hessian.shift_free(point.gradient + hessian.times(base - point.theta), base)
        # The model is damped too. Or rounding would move each solve further along a flat face.
        pulled = gradient + hessian.damp(base - point.theta)
        rhs, so_far = -root * (pulled + subgradient), self.energy(base, gradient)

        def tolerance(decrement: Array) -> Array:
            wanted = jnp.minimum(self.tolerance(decrement + so_far), _ROUGHEST * decrement)
            if hessian.matrix is None:  # Multipliers converge only if the solves' errors shrink.
                wanted *= jnp.maximum(_TIGHTENING ** s.solves.astype(wanted.dtype), _TIGHTEST)
            is_unbounded = self.takes_any_steps & (decrement > _UNBOUNDED * point.size)
            return jnp.where(is_unbounded, jnp.inf, wanted)

        system = face.system(hessian, s.on_face, jnp.where(s.on_face, 0, s.damping))
        x, decrement, accurate, _ = system.solve(
            jnp.where(s.on_face, jacobian(rhs), rhs), tolerance, self.unfinished(s)
        )
        move = root * jnp.where(s.on_face, jacobian(x), x)
        # Along a flat direction the move would be so long that `v` lost its subgradient.
        reach = _REACH * (1 + jnp.maximum(jnp.abs(s.theta), jnp.abs(base)).max())
        cut = jnp.minimum(reach / jnp.abs(move).max(), 1)
        move, decrement = cut * move, cut * decrement
        change = hessian.times(move)
        energy = jnp.where(s.on_face, self.energy(base + move, gradient + change), so_far)
        change += hessian.damp(move)

        # On the face, where the model's gradient and the subgradient would cancel.
        across = move / root + rhs - root * change
        target = s._replace(
            theta=base + move, subgradient=subgradient + (across - jacobian(across)) / root
        )
        error, allowed = self._error(target), self._allowed(target.theta, energy, s.solves)
        is_true = s.on_face & (cut == 1) & (error <= allowed)

        def along(length: Array) -> _State:
            dual = s.subgradient + length * (target.subgradient - s.subgradient)
            theta = s.theta + length * jnp.where(s.on_face, target.theta - s.theta, move)
            return s._replace(theta=theta, subgradient=jnp.where(s.on_face, dual, s.subgradient))

        def slope(length: Array) -> Array:
            """Of the Lagrangian along the move, or on the face of minus its dual."""
            there = along(length)
            theta, force = there.face.split(penalty)
            of_dual = ((theta - there.theta) * (target.subgradient - s.subgradient)).sum()
            return jnp.where(s.on_face, of_dual, ((pulled + length * change + force) * move).sum())

        length, at_end = first_zero(slope, move.dtype, self.unfinished(s) & ~is_true)
        new = select(is_true, target, select(s.on_face & (cut < 1), s, along(length)))

        damped = s.damping * (hessian.diagonal * move * move).sum()
        met_no_kink = (cut == 1) & (jnp.abs(at_end + damped) <= decrement / 100)
        is_rounding = (decrement <= allowed) | (length * jnp.abs(move).max() < self.eps * reach)
        on_face = jnp.where(s.on_face, is_true, met_no_kink | is_rounding)
        raised = jnp.clip(
            _DAMPING_FACTOR * jnp.maximum(s.damping, self.eps / 16) / cut, 0, _MOST_DAMPING
        )
        lowered = jnp.where(length == 1, s.damping / _DAMPING_FACTOR, s.damping)
        damping = jnp.where(cut < 1, raised, lowered)
        # A solve that came from far away has cancelled too much to be believed. Another follows.
        solved = is_true & accurate & (decrement <= _MOST_CANCELLATION * energy + allowed)
        steps = self.steps(
            new.theta, jacobian(root * jnp.where(s.on_face, new.subgradient, subgradient)) / root
        )
        return new._replace(
            steps=jnp.where(
                solved, s.steps, jnp.where(s.on_face, steps, jnp.maximum(steps, s.steps))
            ),
            on_face=on_face,
            damping=jnp.where(s.on_face, s.damping, damping),
            error=jnp.where(solved, error, jnp.inf),
            size=decrement + so_far,
            solves=s.solves + 1,
        )

    def energy(self, theta: Theta, gradient: Theta) -> Float[Array, ""]:
        """The step's squared length in the Hessian's norm, from the model's `gradient` there."""
        return jnp.abs(((gradient - self.point.gradient) * (theta - self.point.theta)).sum())

    def _error(self, s: _State) -> Float[Array, ""]:
        """How far `prox` moves both halves of the pair. It leaves a true one where it is."""
        miss, root = s.face.split(self.penalty)[0] - s.theta, jnp.sqrt(self.curvature)
        # A slope that the subgradient misses may be gained over a long way, if a twin gives way.
        slope = jnp.maximum(jnp.abs(miss) - 8 * self.eps * jnp.abs(s.face.v), 0) / s.steps
        reach = jnp.abs(s.theta).max()
        return ((miss * root) ** 2 + (miss / s.steps / root) ** 2).sum() + slope.max() * reach / 16

    def _allowed(self, theta: Theta, energy: Array, solves: Array) -> Float[Array, ""]:
        """What is left counts toward the gap, so a search that meets only rounding may give way."""
        rounding = (4 * self.eps) ** 2 * (self.curvature * theta * theta).sum()
        conceded = _CONCEDED * tolerances(theta.dtype).default_tol * self.point.size * (4 + solves)
        return self.tolerance(energy) + rounding + conceded
