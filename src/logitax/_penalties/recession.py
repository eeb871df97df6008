"""Stand-ins for the user's penalties, which the search for separation adds to its barrier.

The directions that a convex penalty does not stop are its *recession cone* (Rockafellar, 1970,
section 8). That of a sum over single weights is a side or two of each axis, and far points show
which. Of any other penalty, the axes show some open directions, and its curvature others.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.devices import vary_like
from .._core.exact import power_of_two_near
from .._core.module import Module
from .._core.tolerances import tolerances
from .term import Scalar, SmoothTerm, Term, Theta

_FAR = 2**16  # How far out a term is probed, beside the coefficients.
_LEVELLED = 1.1  # An image that grows by less, from there to four times as far, has stopped.
_LONG = 2.0**70  # With this step, a slope of 1e-15 brings a point back from there.
_ROUNDING = 1e-3  # A relative change that is far more than a user's own arithmetic would make.
_WIDTH = 4  # Of the rounded kink, in a scaled column's coefficient. With less, more searches fail.


class Recession(SmoothTerm):
    """Half the square of each coefficient's part on a side to which it cannot run off."""

    cannot_rise: Bool[Array, "*k p"]
    cannot_fall: Bool[Array, "*k p"]
    is_diagonal: ClassVar[bool] = True

    @staticmethod
    def of(terms: Sequence[Any], theta: Theta, scale: Array) -> "Recession":
        """Where the `terms` push a far point back. Coefficients are `scale` times the user's."""
        far = _far_points(theta, scale)

        def pushes_back(point: Theta) -> Array:
            found = jnp.zeros(theta.shape, bool)
            for term in terms:
                if term.is_proximal:
                    found |= term.prox(point, _LONG) / point < 1 - _ROUNDING
                else:  # Where it levels off, terms as large as its other side's slope may cancel.
                    other = jnp.nan_to_num(jnp.abs(term.gradient(-point / _FAR)), posinf=0)
                    least = tolerances(theta.dtype).cancellation * other
                    found |= term.gradient(point) * jnp.sign(point) > least
            return found

        return Recession(*jax.vmap(jax.vmap(pushes_back))(jnp.stack([far, -far])).any(1))

    def within(self, term: Term, theta: Theta, scale: Array) -> "Recession":
        """With the coefficients that the constraint in any proximal `term` keeps bounded.

        If the projections of far points v and -v stay bounded, every open direction is orthogonal
        to v. For a v with no pattern, none then moves a coefficient that v does.
        """
        far = _far_points(theta, scale)

        def reaches(axes: Any) -> Array:
            points = jnp.where(axes, jnp.concatenate([far, -far]), 0)
            return jnp.abs(jax.vmap(jax.vmap(term.prox))(jnp.stack([points, 4 * points])) / scale)

        near, further = reaches(True)
        is_bounded = (further <= _LEVELLED * near).all(0)
        near, further = reaches(is_bounded).reshape(2, 4, -1).max(-1)
        is_bounded &= (further <= _LEVELLED * near).all()
        return Recession(self.cannot_rise | is_bounded, self.cannot_fall | is_bounded)

    @property
    def is_one_sided(self) -> Bool[Array, ""]:
        """Whether any coefficient is stopped on one side alone."""
        return (self.cannot_rise != self.cannot_fall).any()

    def exceeds(self, other: "Recession") -> Bool[Array, ""]:
        rises, falls = self.cannot_rise > other.cannot_rise, self.cannot_fall > other.cannot_fall
        return (rises | falls).any()

    def on_both_sides(self) -> "Recession":
        """For just the coefficients that are stopped both ways. It is quadratic."""
        return Recession(*[self.cannot_rise & self.cannot_fall] * 2)

    def largest_decrement(self, slope: float) -> Scalar:
        """That still shows a margin which rises at this `slope`.

        At x the rounded kink's own decrement is about 1 / x², and it hides a slope of 1 / x³.
        """
        return jnp.where(self.is_one_sided, slope ** (2 / 3), jnp.inf)

    def value(self, theta: Theta) -> Scalar:
        rises, falls = (_negative_part(sign * theta / _WIDTH) ** 2 for sign in (-1, 1))
        one_sided = self.cannot_rise * rises + self.cannot_fall * falls
        return jnp.where(self.cannot_rise & self.cannot_fall, theta**2, one_sided).sum() / 2

    def gradient(self, theta: Theta) -> Theta:
        return jax.grad(self.value)(vary_like(theta, self))

    def stiffness(self, theta: Theta) -> Theta:
        return jax.jvp(self.gradient, (theta,), (1 + 0 * theta,))[1]

    def flat_part(self, direction: Theta) -> Theta:
        return jnp.where(jnp.where(direction > 0, self.cannot_rise, self.cannot_fall), 0, direction)

    def covers(self, p: int) -> Bool[Array, " p"]:
        return (self.cannot_rise & self.cannot_fall).reshape(-1, p).all(0)


class Distance(Module):
    """Half the squared distance, in the user's units, from where a proximal `term` is least.

    That set has the term's recession cone, and a long step of `prox` projects onto it. Points are
    first moved by `push`, to the far side of the constraints that bind the fit.
    """

    term: Term
    push: Theta
    scale: Array

    def gradient(self, theta: Theta) -> Theta:
        v = theta + self.push
        return (v - self.term.prox(v, _LONG)) / self.scale**2

    def stiffness(self, theta: Theta) -> Theta:
        """An upper bound, but zero where `prox` leaves a coefficient alone."""
        noise = vary_like(fixed_noise(theta.shape, theta.dtype), theta)
        return (jax.jvp(self.gradient, (theta,), (noise,))[1] != 0) / self.scale**2


class Osculating(SmoothTerm):
    """While it `is_used`, the quadratic form whose curvature is that of the `terms` at a point."""

    terms: tuple[SmoothTerm | Distance, ...]
    at: Theta
    is_used: Any
    is_quadratic: ClassVar[bool] = True

    @property
    def has_links(self) -> Bool[Array, ""]:
        """Whether that curvature is not diagonal, by a spot check."""
        noise = fixed_noise(self.at.shape, self.at.dtype)
        found, if_diagonal = self.gradient(noise), self.gradient(1 + 0 * noise) * noise
        return (jnp.abs(found - if_diagonal) > _ROUNDING * jnp.abs(found)).any()

    def value(self, theta: Theta) -> Scalar:
        return (self.gradient(theta) * theta).sum() / 2

    def gradient(self, theta: Theta) -> Theta:
        at, theta = vary_like((self.at, theta), self.at, theta)
        products = (jax.jvp(term.gradient, (at,), (theta,))[1] for term in self.terms)
        return jnp.where(self.is_used, sum(products), 0)

    def stiffness(self, theta: Theta) -> Theta:
        diagonals = (term.stiffness(self.at) for term in self.terms)
        return jnp.where(self.is_used, sum(diagonals), 0) + 0 * theta

    def covers(self, p: int) -> Bool[Array, " p"]:
        return jnp.zeros(p, bool)


def open_part(term: Term, theta: Theta, direction: Theta, scale: Array) -> Theta:
    """The nearest direction that a proximal `term` does not stop, from two far points along it."""
    length = _length_to_far(theta, direction, scale)
    points = length * jnp.stack([direction, 2 * direction])
    near, further = jax.vmap(term.prox, (0, None))(points, _LONG)
    found = (further - near) / length
    sizes = jnp.abs(found / scale)
    is_rounding = sizes < tolerances(theta.dtype).cancellation * sizes.max()
    return jnp.where(is_rounding & (direction == 0), 0, found)


def stops(term: SmoothTerm, theta: Theta, direction: Theta, scale: Array) -> Bool[Array, ""]:
    """Whether it still rises far along `direction`, by more than the rounding of that slope."""
    move, limits = _length_to_far(theta, direction, scale) * direction, tolerances(theta.dtype)
    ahead, behind = jax.vmap(term.gradient)(jnp.stack([theta + move, -move / _FAR]))
    rounding = limits.cancellation * (jnp.abs(ahead) + jnp.nan_to_num(jnp.abs(behind), posinf=0))
    if term.is_quadratic:  # That of a matrix's entries, in its null space.
        rounding += limits.eigenvalue_floor * term.stiffness(theta) * jnp.abs(move)
    return ~((ahead * direction - rounding * jnp.abs(direction)).sum() <= 0)


def _length_to_far(theta: Theta, direction: Theta, scale: Array) -> Scalar:
    """Far in the user's units too, in which a column of large numbers has a tiny weight."""
    unit = jnp.where(direction != 0, scale, 0).max(initial=1)
    length = _FAR * (1 + abs(theta / scale).max()) * unit / jnp.abs(direction).max()
    return power_of_two_near(jnp.nan_to_num(length, posinf=1))


def _far_points(theta: Theta, scale: Array) -> Array:
    """Two, of opposite patterns. One of them pushes back each weight that is tied to others."""
    pattern = fixed_noise(theta.shape, theta.dtype) / 2
    return _FAR * (1 + abs(theta / scale).max()) * scale * jnp.stack([1 + pattern, 1 - pattern])


def _negative_part(x: Array) -> Array:
    """A smooth `max(-x, 0)`, which fades as `1 / x`. Newton's steps would circle around a kink."""
    root = jnp.sqrt(x * x + 4)
    return jnp.where(x > 0, 2 / (root + jnp.abs(x)), (root - x) / 2)
