"""Telling a minimum from a saddle, for an objective that need not be convex."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._core.arrays import fixed_noise
from .._core.tolerances import tolerances
from .._objective import Objective, Survey
from .._penalties import Theta
from .face import Face
from .hessian import hessian_at


def is_local_minimum(
    objective: Objective, survey: Survey, theta: Theta, face: Face | None, enabled: Bool[Array, ""]
) -> Bool[Array, ""]:
    """Whether no direction on the face curves downward, beyond rounding."""
    loss, limits = objective.loss, tolerances(theta.dtype)
    # Row by row. A share of the diagonal would hide a saddle between correlated columns.
    lenient = loss.convexified(jnp.asarray(limits.downward_curvature, theta.dtype))
    objective, matrix = objective.replace(loss=lenient), objective.form.matrix
    hessian = hessian_at(objective, survey, theta, matrix)[0].kept_convex()
    # A shift of all classes is flat, and would only hold the solve up.
    noise = fixed_noise(theta.shape, theta.dtype) * jnp.sqrt(hessian.diagonal)
    probe = loss.shift_free(noise, hessian.diagonal)
    if face is None:
        system = hessian.system(objective.penalty.active(theta))
    else:
        system = face.system(hessian)
        probe = face.jacobian(objective.penalty)(jnp.sqrt(face.steps) * probe)
    return system.curves_upward(probe, enabled)
