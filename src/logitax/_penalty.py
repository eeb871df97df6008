"""The elastic-net penalty: its value, slope and proximal map."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Theta = Float[Array, "*k p"]


class Penalty(NamedTuple):
    """A strength for each column of the coefficients. `l1=None` is the smooth problem."""

    l2: Float[Array, " p"]
    l1: Float[Array, " p"] | None

    def value(self, theta: Theta) -> Float[Array, ""]:
        each = self.l2 / 2 * theta * theta
        if self.l1 is not None:
            each += self.l1 * jnp.sign(theta) * theta  # Unlike `abs`, has slope 0 at 0.
        return each.sum()

    def l1_change(self, theta: Theta, step: Theta) -> Float[Array, ""] | float:
        """How much the L1 term grows along `step`, exactly even for a step near rounding."""
        if self.l1 is None:
            return 0.0
        sign, moved = jnp.sign(theta), theta + step
        growth = jnp.where(jnp.sign(moved) == sign, sign * step, jnp.abs(moved) - jnp.abs(theta))
        return (self.l1 * growth).sum()

    def subgradient(self, theta: Theta, smooth_gradient: Theta) -> Theta:
        """The shortest subgradient of the objective: zero at the optimum."""
        if self.l1 is None:
            return smooth_gradient
        at_zero = soft_threshold(smooth_gradient, self.l1)
        return jnp.where(theta == 0, at_zero, smooth_gradient + self.l1 * jnp.sign(theta))

    def active(self, theta: Theta) -> Bool[Array, "*k p"] | None:
        """The coefficients that L1 does not hold at zero; None if there is no L1."""
        return None if self.l1 is None else (theta != 0) | (self.l1 == 0)

    def covers(self) -> Bool[Array, " p"]:
        """The columns that are penalised at all."""
        return self.l2 > 0 if self.l1 is None else (self.l2 > 0) | (self.l1 > 0)

    def for_columns_divided_by(self, scale: Float[Array, " p"]) -> "Penalty":
        """The same penalty on the coefficients of rescaled columns."""
        largest, smallest = 1e30, 1e-30  # Neither overflow nor lose that a column is penalised.

        def rescaled(strength: Array, divisor: Array) -> Array:
            exact = strength / divisor
            in_range = (strength == 0) | ((exact > smallest) & (exact < largest))
            return jnp.where(in_range, exact, jnp.where(exact > 1, largest, smallest))

        l1 = None if self.l1 is None else rescaled(self.l1, scale)
        return Penalty(rescaled(self.l2, scale * scale), l1)


def soft_threshold(x: Array, threshold: Array) -> Array:
    """The proximal map of `threshold * |x|`."""
    return x - jnp.clip(x, -threshold, threshold)
