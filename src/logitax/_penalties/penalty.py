"""The whole penalty: the elastic net, plus any terms of the user's.

It has a *smooth part*, which gradients and Hessians cover, and a convex *kinked part*. That is the
L1 norm, whose kinks are known one by one, or a term that is known only through its proximal map.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.devices import vary_like
from .._core.kernels import totals
from .._core.module import Module
from .._core.tolerances import tolerances
from .term import OnItsFace, Scalar, SmoothTerm, Term, Theta

Mask = Bool[Array, "... p"] | None  # None stands for all coefficients, and compiles to less.

_ROUNDINGS = 4  # Of a curvature. Rounding the entries of a second difference can alone add 1.3.


class Penalty(Module):
    """`l2 / 2 * theta**2 + l1 * |theta|`, plus the `smooth` terms and the `proximal` one.

    In a `Problem` the strengths have the user's shapes; in an `Objective`, one for each column.

    Attributes:
        floor: a constant in the solver's objective. A prior with no rows would leave it zero at the
            optimum, where no relative gap is small.
    """

    l2: Any
    l1: Any = None
    smooth: tuple[SmoothTerm, ...] = ()
    proximal: Term | None = None
    floor: Any = None

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and self.proximal is None

    @property
    def is_elastic_net(self) -> bool:
        return not self.smooth and self.proximal is None

    @property
    def is_convex(self) -> bool:
        return all(term.is_convex for term in self.smooth)

    @property
    def reaches_bias(self) -> bool:
        return any(term.reaches_bias for term in self.smooth)

    @property
    def is_diagonal(self) -> bool:
        return all(term.is_diagonal for term in self.smooth)

    @property
    def is_smooth_on_faces(self) -> bool:
        """A user's proximal term may have no derivatives, or kinks that link weights."""
        return self.proximal is None or getattr(self.proximal.penalty, "is_smooth_on_faces", False)

    def on_a_face(self) -> "Penalty":
        """With a proximal term as a smooth one, for the coefficients that no kink holds."""
        if self.proximal is None:
            return self
        return self.replace(smooth=(*self.smooth, OnItsFace(self.proximal)), proximal=None)

    def for_columns_less(self, center: Float[Array, " p"]) -> "Penalty":
        return self.replace(smooth=tuple(term.for_columns_less(center) for term in self.smooth))

    def for_columns_divided_by(self, scale: Float[Array, " p"]) -> "Penalty":
        """The same penalty on the coefficients of rescaled columns."""
        return Penalty(
            _rescaled(self.l2, scale * scale),
            None if self.l1 is None else _rescaled(self.l1, scale),
            tuple(term.for_columns_divided_by(scale) for term in self.smooth),
            self.proximal and self.proximal.for_columns_divided_by(scale),
            self.floor,
        )

    def covers(self) -> Bool[Array, " p"]:
        """The columns along which the penalty grows without bound."""
        covered = self.l2 > 0 if self.l1 is None else (self.l2 > 0) | (self.l1 > 0)
        for term in filter(None, (*self.smooth, self.proximal)):
            covered |= term.covers(len(self.l2))
        return covered

    def net_values(self, theta: Theta) -> Theta:
        """The elastic net's value for each coefficient."""
        # Unlike `abs`, the product with the sign has the slope 0 at 0.
        return (self.l2 / 2 * theta + (0 if self.l1 is None else self.l1 * jnp.sign(theta))) * theta

    def terms_value(self, theta: Theta) -> Scalar | float:
        return sum(term.value(theta) for term in self.smooth) + self._proximal_value(theta)

    def value(self, theta: Theta) -> Scalar:
        return self.net_values(theta).sum() + self.terms_value(theta)

    def stated_value(self, theta: Theta) -> Scalar:
        """`value`, but infinite outside a constraint."""
        rounding = 8 * jnp.finfo(theta.dtype).eps * jnp.abs(theta)
        is_outside = (
            self.proximal is not None and (jnp.abs(self.project(theta) - theta) > rounding).any()
        )
        return jnp.where(is_outside, jnp.inf, self.value(theta))

    # The smooth part.

    def smooth_gradient(self, theta: Theta) -> Theta:
        return sum((term.gradient(theta) for term in self.smooth), self.l2 * theta)

    def curve(self, theta: Theta, vector: Theta) -> Theta:
        """Its Hessian at `theta`, times `vector`."""
        if not self.smooth:
            return self.l2 * vector
        theta, vector = vary_like((theta, vector), theta, vector)
        return jax.jvp(self.smooth_gradient, (theta,), (vector,))[1]

    def stiffness(self, theta: Theta) -> Float[Array, "... p"]:
        """That Hessian's diagonal, roughly."""
        return sum((term.stiffness(theta) for term in self.smooth), self.l2)

    def diagonal_part(self) -> "Penalty":
        return self.replace(smooth=tuple(term for term in self.smooth if term.is_diagonal))

    def blur(self, theta: Theta, for_a_step: bool = False) -> Any:
        """A diagonal that bounds the rounding of that Hessian in a singular term's null space.

        A graph Laplacian's curvature cancels there, to a number of either sign. It is None if no
        term links coefficients. A step gets some in the columns that a prior covers too.
        """
        limits, parts = tolerances(theta.dtype), []
        for term in (term for term in self.smooth if term.is_convex and term.links):
            is_open = ~term.covers(theta.shape[-1])
            shares = [] if term.is_diagonal else [_ROUNDINGS * limits.eps * is_open]
            # A prior's bias links the centred columns, and a shift of all classes can leave it
            # alone. Its terms cancel before they are squared, so it needs far less.
            if term.reaches_bias and theta.ndim == 2:
                shares.append(limits.curvature_floor * (is_open | for_a_step))
            parts += [sum(shares) * term.stiffness(theta)] if shares else []
        return sum(parts) if parts else None

    # The kinked part.

    def slope(self, theta: Theta) -> Theta:
        """The gradient in the `active` coefficients, but for a proximal term's."""
        return self.smooth_gradient(theta) + (0 if self.l1 is None else self.l1 * jnp.sign(theta))

    def active(self, theta: Theta) -> Mask:
        """The coefficients that sit on no kink of the L1 norm."""
        return None if self.l1 is None else (theta != 0) | (self.l1 == 0)

    def l1_changes(self, theta: Theta, step: Theta) -> Theta:
        """How much each coefficient's L1 term grows, exactly even for a step near rounding."""
        if self.l1 is None:
            return jnp.zeros_like(theta)
        sign, moved = jnp.sign(theta), theta + step
        return self.l1 * jnp.where(moved * sign > 0, sign * step, jnp.abs(moved) - jnp.abs(theta))

    def kinked_change(self, theta: Theta, step: Theta) -> Scalar:
        """How much the kinked part grows along `step`. With a proximal term, it errs upward."""
        before, after = self._proximal_value(theta), self._proximal_value(theta + step)
        rounding = 2 * jnp.finfo(theta.dtype).eps * (jnp.abs(before) + jnp.abs(after))
        return totals(self.l1_changes(theta, step))[0] + (after - before) + rounding

    def least_subgradient(self, theta: Theta, gradient: Theta) -> Theta:
        """The shortest of `gradient` plus a subgradient of the kinked part: zero at the optimum.

        With a proximal term it is only the gradient mapping, which vanishes at the same points.
        """
        if self.proximal is not None:
            steps = self.admissible(jnp.ones_like(theta))
            return -self.prox_move(theta, -steps * gradient, steps) / steps
        if self.l1 is None:
            return gradient
        at_zero = gradient - jnp.clip(gradient, -self.l1, self.l1)
        return jnp.where(theta == 0, at_zero, gradient + self.l1 * jnp.sign(theta))

    def admissible(self, steps: Array, longest: bool = False) -> Array:
        """The longest steps that `prox` takes, of at most `steps`; or the shortest of at least."""
        if self.proximal is None:
            return steps
        return self.proximal.admissible(steps, len(self.l2), longest)

    def prox(self, theta: Theta, steps: Array) -> Theta:
        """The kinked part's proximal point, for `admissible` steps."""
        theta += self._soft_threshold(theta, jnp.zeros_like(theta), steps)
        if self.proximal is None:
            return theta
        return self.proximal.prox(theta, jnp.broadcast_to(steps, theta.shape))

    def prox_move(self, theta: Theta, descent: Theta, steps: Array) -> Theta:
        """The move to `prox(theta + descent)`. Unlike its end, a tiny move keeps its digits."""
        if self.proximal is None:
            return self._soft_threshold(theta, descent, steps)
        return self.prox(theta + descent, steps) - theta

    def project(self, theta: Theta) -> Theta:
        """The nearest point that meets the constraint, if there is one."""
        if self.proximal is None:
            return theta
        return jnp.where(self.proximal.value(theta) < jnp.inf, theta, self.proximal.prox(theta))

    def location(
        self, theta: Float[Array, "k p"], present: Bool[Array, " k"], mean: Float[Array, " p"]
    ) -> Array:
        """For each column, the shift of the `present` classes that leaves the least penalty.

        With terms of the user's it is a guess, made only if it does no harm. Solvers find the rest.
        """
        count, shift = jnp.maximum(present.sum(dtype=theta.dtype), 1), mean
        if self.l1 is not None:
            # With i of the K coefficients below the shift, the net is stationary at
            # mean + l1 / l2 * (K - 2 i) / K. That falls with i while the sorted coefficients rise,
            # and the minimum is where the two cross. Without l2, it is a median.
            pull = self.l1 * (
                1 - 2 * jnp.arange(len(theta) + 1, dtype=theta.dtype)[:, None] / count
            )
            stationary = jnp.where(pull == 0, mean, mean + pull / self.l2)
            stationary = jnp.where((pull == 0) & (self.l1 > 0) & (self.l2 == 0), 0, stationary)
            ordered = jnp.sort(jnp.where(present[:, None], theta, jnp.inf), axis=0)
            next_above = jnp.pad(ordered, ((0, 1), (0, 0)), constant_values=jnp.inf)
            shift = jnp.minimum(stationary, next_above).max(0)
        if self.is_elastic_net:
            return shift
        moved, before = theta - shift * present[:, None], self.value(theta)
        rounding = 4 * jnp.finfo(theta.dtype).eps * jnp.abs(before)
        is_harmless = self.stated_value(moved) <= before + (0 if self.smooth else rounding)
        return jnp.where(is_harmless, shift, 0)

    def _soft_threshold(self, theta: Theta, descent: Theta, steps: Array) -> Theta:
        if self.l1 is None:
            return descent
        target, threshold = theta + descent, steps * self.l1
        return jnp.where(
            jnp.abs(target) <= threshold, -theta, descent - jnp.sign(target) * threshold
        )

    def _proximal_value(self, theta: Theta) -> Scalar | float:
        return 0.0 if self.proximal is None else self.proximal.value_inside(theta)


def _rescaled(strength: Float[Array, " p"], divisor: Float[Array, " p"]) -> Float[Array, " p"]:
    """`strength / divisor`, which neither overflows nor loses that a column is penalised."""
    largest, smallest = (1e30, 1e-30) if strength.dtype == jnp.float32 else (1e150, 1e-150)
    exact = strength / divisor
    in_range = (strength == 0) | ((exact > smallest) & (exact < largest))
    return jnp.where(in_range, exact, jnp.where(exact > 1, largest, smallest))
