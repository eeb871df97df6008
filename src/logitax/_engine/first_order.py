"""Gradient descent and optax. They step in the user's own weights and bias.

Whoever asks for one of these wants its own iterates, so Newton's method only checks them.
"""

import contextlib
from collections.abc import Iterator
from traceback import walk_tb
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._core.arrays import as_scalar
from .._core.models import Model, pack
from .._newton import assuming_even_curvature
from .._objective import Objective, Point, Survey
from .._penalties import Theta
from .solver import Proposal, Solver


class GradientDescent(Solver):
    """Steps of `learning_rate` (a scalar, which may be traced) times the negative gradient.

    With `l1` or a proximal penalty, each step is followed by its proximal map.
    """

    learning_rate: Float[ArrayLike, ""]
    default_max_steps: ClassVar[int] = 10_000
    handles_kinks: ClassVar[bool] = True
    has_curvature: ClassVar[bool] = False

    def __init__(self, learning_rate: Any):
        self.learning_rate = as_scalar(learning_rate, "learning_rate")

    def settings(self) -> dict[str, Any]:
        return {"learning_rate": self.learning_rate}

    def propose(self, objective: Objective, survey: Survey, point: Point, memory: Any) -> Proposal:
        penalty = objective.penalty.for_columns_divided_by(1 / objective.design.frame.scale)
        rate = penalty.admissible(jnp.asarray(self.learning_rate, point.theta.dtype))
        here = objective.to_user(point.theta)
        move = penalty.prox_move(here, -rate * _user_gradient(objective, point), rate)
        return Proposal(objective.from_user(here + move), _estimate(objective, survey, point), None)


class Optax(Solver):
    """Any optax transformation. Its parameters are the model."""

    transformation: optax.GradientTransformation = eqx.field(static=True)
    default_max_steps: ClassVar[int] = 10_000
    has_curvature: ClassVar[bool] = False
    closes_over_values: ClassVar[bool] = True

    def init(self, objective: Objective, survey: Survey, start: Point) -> Any:
        model: Any = objective.unpack(objective.to_user(start.theta))
        with _explaining_failure():
            return lax.stop_gradient(jax.tree.map(jnp.asarray, self.transformation.init(model)))

    def propose(self, objective: Objective, survey: Survey, point: Point, memory: Any) -> Proposal:
        def value_fn(model: Model) -> Array:
            # Carries the analytic gradient, the only one that is right on every kind of sharding.
            theta = objective.from_user(pack(model))
            there = objective.evaluate(lax.stop_gradient(theta))
            return there.value + (there.gradient * (theta - there.theta)).sum()

        model: Any = objective.unpack(objective.to_user(point.theta))
        gradient: Any = objective.unpack(_user_gradient(objective, point))
        update: Any = optax.with_extra_args_support(self.transformation).update
        with _explaining_failure():
            extra = dict(value=point.value, grad=gradient, value_fn=value_fn)
            updates, state = update(gradient, memory, model, **extra)
            state = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), state, memory)
            model = optax.apply_updates(model, updates)
        # The transformation may close over a traced rate, on which the optimum does not depend.
        theta, state = lax.stop_gradient((objective.from_user(pack(model)), state))
        estimate = _estimate(objective, survey, point)
        return Proposal(theta, estimate, state, is_update=(pack(updates) != 0).any())


def _user_gradient(objective: Objective, point: Point) -> Theta:
    center, scale = objective.design.frame
    return point.gradient * scale + point.gradient[..., -1:] * center


def _estimate(objective: Objective, survey: Survey, point: Point) -> Theta:
    gradient = objective.penalty.least_subgradient(point.theta, point.gradient)
    diagonal = assuming_even_curvature(objective, survey, point).diagonal
    return jnp.where(diagonal > 0, gradient * gradient / diagonal, 0) / 2


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        if "varying" in str(error):
            raise TypeError(
                "optax's line searches fail shard_map's checks when devices fit different "
                "problems. Use logitax.LBFGS(), or pass `check_vma=False` to shard_map."
            ) from error
        frames = (frame for frame, _ in walk_tb(error.__traceback__))
        if any(
            f.f_code.co_name == "__call__" and isinstance(f.f_locals.get("self"), Model)
            for f in frames
        ):
            raise TypeError(
                "optax called a model that it was given as labels or as a mask, since a model is "
                "callable. Pass a function that returns it: `lambda _: LogisticRegression(...)`."
            ) from error
        raise TypeError(
            f"The optax `solver` raised: {error}\nIf it needs more than the model, its loss and "
            "its gradient, as `lookahead` and `sam` do, pass the optimiser that it wraps, or "
            "write your own loop over `jax.grad(logitax.loss)`."
        ) from error
