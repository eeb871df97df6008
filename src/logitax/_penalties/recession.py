"""The ways in which a proximal term lets each coefficient run off, for the search for separation.

The directions that it does not stop are its *recession cone* (Rockafellar, 1970, section 8). From
far away, and with a long enough step, its proximal map is the projection onto that cone. So the
image of a far point on an axis moves off with it, unless no ray of the cone has a part that way.

A map that mixes the weights may lose them beside so long a step. Only its constraint is probed.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._core.devices import vary_like
from .term import Scalar, SmoothTerm, Term, Theta

_MOST_PROBED = 4096  # Coefficients, each of which takes four proximal maps.
_FAR = 2**16  # How far out a term is probed, beside the coefficients; and four times that.
_LEVELLED = 1.1  # An image that grows by less between those two has stopped.
_LONG = 2.0**70  # With this step, a slope of 1e-15 brings a point back from there.
_WIDTH = 4  # Of the rounded kink, in a scaled column's coefficient. With less, more searches fail.


class Recession(SmoothTerm):
    """Half the square of each coefficient's part on a side to which it cannot run off."""

    cannot_rise: Bool[Array, "*k p"]
    cannot_fall: Bool[Array, "*k p"]
    is_diagonal: ClassVar[bool] = True

    @staticmethod
    def of(term: Term, theta: Theta, scale: Array) -> "Recession":
        """For a term whose coefficients are `scale` times the user's."""
        distances = jnp.array([1, 4, -1, -4], theta.dtype) * _FAR * (1 + abs(theta / scale).max())

        def probe(axes: Array) -> Array:
            def reach(distance: Array) -> Array:
                point = jnp.where(axes, distance * scale, 0)
                if term.is_diagonal:
                    return jnp.abs(term.prox(point, _LONG) / scale)
                return jnp.abs(term.prox(point) / scale).max()

            images = jax.vmap(reach)(distances)
            near, far = images[::2], images[1::2]
            # A penalty that falls without end would carry both points equally far.
            return (far <= _LEVELLED * near) & (far < distances[0])

        if term.is_diagonal:
            return Recession(*probe(jnp.ones(theta.shape, bool)))
        if theta.size > _MOST_PROBED:
            return Recession(*jnp.zeros((2, *theta.shape), bool))
        places = jnp.arange(theta.size).reshape(theta.shape)
        stops = lax.map(lambda place: probe(places == place), places.ravel())
        return Recession(*stops.T.reshape(2, *theta.shape))

    @property
    def is_one_sided(self) -> Bool[Array, ""]:
        """Whether any coefficient is stopped on one side alone."""
        return (self.cannot_rise != self.cannot_fall).any()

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


def _negative_part(x: Array) -> Array:
    """A smooth `max(-x, 0)`, which fades as `1 / x`. Newton's steps would circle around a kink."""
    root = jnp.sqrt(x * x + 4)
    return jnp.where(x > 0, 2 / (root + jnp.abs(x)), (root - x) / 2)
