"""Telling a minimum from a saddle, for an objective that need not be convex."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.tolerances import tolerances
from .._objective import Objective, Survey
from .._penalties import Theta
from .face import Face
from .hessian import hessian_at
from .linear import System

_UNMET = 1e-10  # The squared part of a probe along a direction, below which it could be missed.


def is_local_minimum(
    objective: Objective, survey: Survey, theta: Theta, face: Face | None, enabled: Bool[Array, ""]
) -> Bool[Array, ""]:
    """Whether no direction on the face curves downward, beyond rounding.

    Conjugate gradients cannot reduce a residual along such a direction without meeting it.
    """
    hessian, _ = hessian_at(objective, survey, theta)
    if face is None:
        active = objective.penalty.active(theta)
        unit = jnp.where(
            (hessian.diagonal > 0) & (active is None or active), lax.rsqrt(hessian.diagonal), 0
        )
        times = hessian.times
    else:
        unit = lax.rsqrt(1 + face.steps * hessian.diagonal)
        jacobian = face.jacobian(objective.penalty)

        def times(vector: Theta) -> Theta:
            return face.product(jacobian, hessian.times, vector)

    system = System(
        lambda x: unit * times(unit * x) + tolerances(theta.dtype).downward_curvature * x,
        lambda residual: residual,
    )
    noise = fixed_noise(theta.shape, theta.dtype)
    return system.solve(noise, lambda d: jnp.full_like(d, _UNMET), enabled).accurate
