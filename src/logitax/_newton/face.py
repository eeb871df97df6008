"""What a proximal map alone says of a penalty's kinks.

Any point `v` gives coefficients `prox(v)` and a subgradient there, `(v - prox(v)) / steps`. The
Jacobian J of `prox` describes the *face* that those coefficients lie on: it is one along flat
directions, zero across a kink, and between the two where the penalty curves. See "Your own loss or
penalty" in docs/mathematics.md.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.devices import vary_like
from .._core.kernels import contract
from .._penalties import Mask, Penalty, Theta
from .hessian import Hessian
from .linear import System, damped_inverse
from .preconditioner import Preconditioner

# A solve leaves out a coefficient whose diagonal is zero. A saturated one's must not underflow.
_LEAST_DIAGONAL = 1e-30
_OFF_ZERO = 1e-10  # A norm has no derivative at zero, where an empty column's `v` is.
_MIXED = 1e-3  # J is not diagonal where two probes of its diagonal differ by this much.
_LEAST_CURVATURE = 1e-8  # On the face, as a share of the Hessian's diagonal.


class Face(NamedTuple):
    """Methods work on vectors over the root of `steps`, in which J is symmetric."""

    v: Theta
    steps: Theta

    def split(self, penalty: Penalty) -> tuple[Theta, Theta]:
        """The coefficients and the subgradient."""
        theta = penalty.prox(self.v, self.steps)
        return theta, (self.v - theta) / self.steps

    def jacobian(self, penalty: Penalty) -> Callable[[Theta], Theta]:
        root = jnp.sqrt(self.steps)
        v = vary_like(jnp.where(self.v == 0, _OFF_ZERO * root, self.v), penalty, root)
        times = jax.linearize(lambda v: self._replace(v=v).split(penalty)[0], v)[1]
        return lambda x: times(vary_like(root * x, v)) / root

    def leaves_free(self, penalty: Penalty) -> Bool[Array, "*k p"]:
        """The coefficients along which the face is flat, and links no other."""
        probe = 1 + fixed_noise(self.v.shape, self.v.dtype) / 2
        return is_rounding(probe - self.jacobian(penalty)(probe), probe)

    def system(
        self, hessian: Hessian, on_face: Bool[Array, ""] | bool = True, damping: Array | float = 0.0
    ) -> System:
        """The model's Hessian along J x, or along x itself for a step that may leave the face.

        It has `damping` times its diagonal added.
        """
        rounded, shape = self.jacobian(hessian.objective.penalty), self.v.shape
        floor = (hessian.damping + damping) * hessian.diagonal

        def jacobian(x: Theta) -> Theta:
            """Exactly one where it is so but for rounding, which would be negative curvature."""
            along = rounded(x)
            return jnp.where(is_rounding(x - along, x), x, along)

        if hessian.matrix is None:
            ones = jnp.ones_like(self.v)
            tangent = jnp.clip(jacobian(ones), 0, 1)  # J's diagonal, if J is diagonal.
            mixed = jnp.abs(jacobian(_signs(ones)) * _signs(ones) - tangent) > _MIXED
            tangent = jnp.where(mixed, jnp.maximum(tangent, 0.5), tangent)
            moved = jnp.where(on_face, tangent, 1)
            metric, root = hessian.preconditioner, jnp.sqrt(self.steps)
            own = jnp.maximum(self.steps * metric.diagonal, _LEAST_DIAGONAL)
            diagonal = moved * (moved * own + (1 - tangent))
            # As it moves along the face, the bias makes up for the columns' means.
            center = root * metric.center
            center = jnp.where(on_face, jacobian(center), center) / root[..., -1:]
            precondition = Preconditioner(center, diagonal, diagonal, None).solve
        else:
            units = jnp.eye(self.v.size, dtype=self.v.dtype)
            tangent = jax.vmap(lambda x: jacobian(x.reshape(shape)).ravel())(units)
            moved, root = jnp.where(on_face, tangent, units), jnp.sqrt(self.steps).ravel()
            times = functools.partial(contract, "ab,bc->ac")
            matrix = times(
                moved,
                times(root * (hessian.matrix + jnp.diag(floor.ravel())) * root[:, None], moved)
                + (units - tangent),
            )
            least = jnp.maximum(_LEAST_CURVATURE * self.steps * hessian.diagonal, _LEAST_DIAGONAL)
            least = contract("ab,b->a", moved * moved, least.ravel())
            precondition = damped_inverse(matrix, jnp.maximum(jnp.diagonal(matrix), least))

        def multiply(x: Theta) -> Theta:
            root, along = jnp.sqrt(self.steps), jacobian(x)
            move = root * jnp.where(on_face, along, x)
            force = hessian.times_damped(move) + damping * hessian.diagonal * move
            force = root * force + (x - along)
            return jnp.where(on_face, jacobian(force), force)

        return System(multiply, precondition)


def active_at(penalty: Penalty, theta: Theta, face: Face | None) -> Mask:
    """The coefficients that move along a fit's last `face`, unless they have yet to leave zero."""
    if face is None:
        return penalty.active(theta)
    moves = face.jacobian(penalty)(1 + fixed_noise(theta.shape, theta.dtype) / 2) != 0
    return moves & ((theta != 0) | (face.split(penalty)[1] == 0))


def is_rounding(difference: Theta, x: Theta) -> Bool[Array, "*k p"]:
    return jnp.abs(difference) <= 4 * jnp.finfo(x.dtype).eps * jnp.abs(x)


def _signs(like: Theta) -> Theta:
    return jnp.sign(fixed_noise(like.shape, like.dtype))
