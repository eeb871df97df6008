"""The solvers with curvature, and the reading of the `solver` argument.

The quasi-Newton ones learn the curvature from the change of the gradient along each step (Nocedal
and Wright, 2006, chapters 6 and 7). They only correct a preconditioner, so scales do not matter.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from .._core.kernels import combine, project, totals
from .._newton import assuming_even_curvature, check_matrix_size
from .._objective import Objective, Point, Problem, Survey
from .._penalties import Scalar
from .first_order import Optax
from .line_search import Secant
from .solver import Proposal, Solver

_ONE_STEP_AWAY = 1e-13  # From this gap, a Newton step takes float64 to its last digit.
# Scaled coefficients this large cancel or saturate. L-BFGS then magnifies the gradient's rounding
# along collinear columns, and drifts along them until the logits have lost their digits.
_LARGEST_NORM = 200
_BEST_LENGTHS = 0.1, 2  # The least and most that one step may say of the preconditioner's scale.
_IDLE_SHARE, _MOST_IDLE = 6, 30  # Steps without progress: a sixth of the patience, up to thirty.


class Newton(Solver):
    """Damped Newton steps with the full Hessian, for up to 8,192 coefficients. Handles `l1`."""

    handles_kinks: ClassVar[bool] = True
    is_newton: ClassVar[bool] = True


class _Secants(NamedTuple):
    """The compact form of Byrd, Nocedal and Schnabel (1994), which needs no loop over the memory.

    With steps S, gradient changes Y and R the upper triangle of S Y', `duals` is R^-1 S.
    `trust` scales the preconditioner, which overshoots along correlations that it does not know.
    """

    duals: Float[Array, "memory size"]
    changes: Float[Array, "memory size"]
    products: Float[Array, " memory"]
    learned: Int[Array, ""]
    trust: Scalar


class LBFGS(Solver):
    """Preconditioned limited-memory BFGS: one pass over X a step, for any number of features."""

    memory: ClassVar[int] = 20

    def init(self, objective: Objective, survey: Survey, start: Point) -> _Secants:
        zeros = jnp.zeros((self.memory, start.theta.size), start.theta.dtype)
        return _Secants(zeros, zeros, zeros[:, 0], jnp.int32(0), jnp.ones_like(start.value))

    def propose(self, objective: Objective, survey: Survey, point: Point, memory: Any) -> Proposal:
        (duals, changes, products, _, trust), shape = memory, point.theta.shape
        first = project(duals, point.gradient.ravel())
        rest = point.gradient - combine(first, changes).reshape(shape)
        step = assuming_even_curvature(objective, survey, point).solve(rest)
        second = products * first - trust * project(changes, step.ravel())
        direction = -(trust * objective.balance(step) + combine(second, duals).reshape(shape))
        # The decrement in full trust, so that short steps are not taken for a small gap.
        return Proposal(
            direction, ((1 - trust) * step * rest - direction * point.gradient) / 2, memory
        )

    def learn(self, memory: Any, secant: Secant, best_length: Scalar) -> _Secants:
        (duals, changes, products, learned, trust), usable = memory, secant.usable
        dual, change = (jnp.where(usable, each, 0) for each in (secant.dual, secant.change))
        slot = usable & (jnp.arange(len(products)) == learned)
        duals -= project(duals, change)[:, None] * dual
        # The root damps it, since the learned directions had their part in the step too.
        trust *= jnp.sqrt(jnp.clip(best_length, *_BEST_LENGTHS))
        return _Secants(
            jnp.where(slot[:, None], dual, duals),
            jnp.where(slot[:, None], change, changes),
            jnp.where(slot, secant.product, products),
            jnp.where(learned + usable < len(products), learned + usable, 0),
            jnp.clip(trust, 1 / len(dual), 1),  # No correlation matrix has a larger eigenvalue.
        )


class Default(LBFGS):
    """L-BFGS while it goes well. It gives way to Newton's method sooner than `LBFGS()` does."""

    memory: ClassVar[int] = 10
    handles_kinks: ClassVar[bool] = True
    is_default: ClassVar[bool] = True

    def proposes(self, objective: Objective) -> bool:
        """L-BFGS cannot step onto a kink, and overshoots where only Jeffreys' prior stops it.

        Nor does its preconditioner know the correlations of a posterior.
        """
        penalty, form = objective.penalty, objective.form
        priors = (term for term in penalty.smooth if term.reaches_bias)
        has_posterior = form.matrix and not all(term.is_diagonal for term in priors)
        return penalty.is_smooth and penalty.is_convex and not (form.row_span or has_posterior)

    def is_stuck(
        self, objective: Objective, steps: Array, idle: Array, gap: Scalar, squared_norm: Scalar
    ) -> Any:
        patience = objective.form.patience  # It is longer where Newton's steps cost more.
        stuck = (idle >= min(patience // _IDLE_SHARE, _MOST_IDLE)) | (steps > patience)
        if not objective.form.matrix:
            return stuck
        is_near = gap.dtype == jnp.float64 and gap < _ONE_STEP_AWAY
        return stuck | is_near | (squared_norm > _LARGEST_NORM**2)


class BFGS(Solver):
    """Preconditioned BFGS with a full inverse Hessian, for up to 8,192 coefficients."""

    def init(self, objective: Objective, survey: Survey, start: Point) -> Array:
        size = start.theta.size
        # A saturated start has almost no curvature, and BFGS would remember that for long.
        typical = start._replace(variance=jnp.maximum(start.variance, survey.entropy / size / 10))
        solve = assuming_even_curvature(objective, survey, typical).solve
        units = jnp.eye(size, dtype=start.theta.dtype).reshape(size, *start.theta.shape)
        columns = jax.vmap(lambda unit: objective.balance(solve(objective.balance(unit))))(units)
        return columns.reshape(size, size)

    def propose(self, objective: Objective, survey: Survey, point: Point, memory: Any) -> Proposal:
        step = objective.balance(project(memory, point.gradient.ravel()).reshape(point.theta.shape))
        return Proposal(-step, step * point.gradient / 2, memory)

    def learn(self, memory: Any, secant: Secant, best_length: Scalar) -> Array:
        dual, change, product, usable = secant
        mapped = project(memory, change)
        other = (product + totals(change * mapped)[0]) / 2 * dual - mapped
        return memory + jnp.where(usable, jnp.outer(dual, other) + jnp.outer(other, dual), 0)


def as_solver(solver: Any, problem: Problem) -> Solver:
    """The `solver` argument, checked against the problem."""
    if solver is None:
        return Default()
    if isinstance(solver, optax.MultiSteps):
        methods: Any = solver.init, solver.update
        solver = optax.GradientTransformationExtraArgs(*methods)
    if isinstance(solver, optax.GradientTransformation):
        solver = Optax(solver)
    if not isinstance(solver, Solver):
        raise TypeError(
            "`solver` must be None, Newton(), LBFGS(), BFGS(), GradientDescent(learning_rate) or "
            f"an optax transformation such as optax.adam(0.1), not {solver!r}."
        )
    name = type(solver).__name__
    if isinstance(solver, Newton | BFGS):
        check_matrix_size(problem.size, f"{name}()", "Use the default solver or LBFGS().")
    if problem.kink and not solver.handles_kinks:
        raise ValueError(
            f"The {name} solver cannot handle {problem.kink}. Use the default solver, Newton() or "
            "GradientDescent(learning_rate)."
        )
    return solver
