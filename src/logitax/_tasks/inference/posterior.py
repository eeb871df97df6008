"""Laplace's approximation of the posterior, as the prior of the next fit."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.models import Model, pack
from ..._core.stages import stage
from ..._core.transforms import is_outside_any_trace
from ..._input import encoder_of, prior_among
from ..._newton import check_matrix_size, hessian_at
from ..._penalties import Prior, Scalar, SmoothTerm, Theta, factored_prior
from .fitted import Fitted, Verdict, ask, matmul, read_bayesian_fit, report
from .information import images_at, in_the_limit, invert, report_unidentified, whitening_basis

_SHIFT_SHARE = 1e-5  # Of the Hessian's diagonal: far above its rounding, and too little to matter.


def posterior(model: Model, X: Any, y: Any, **objective: Any) -> Prior:
    """What the rows and the penalties of a fit say of its coefficients, as a `Prior`.

    Its mean is `model`, and its precision the Hessian of the total objective there. For `p`
    coefficients those have the shapes `(p,)` and `(p, p)`, or in a softmax `(k, p)` and
    `(k * p, k * p)`. `lax.scan` can carry it from a `Prior` of the same shapes. That of a
    frame's model knows its columns, and reads the next frame as the model does.

    A coefficient that neither the penalties nor the data identify raises `ValueError`, or gives NaN
    inside a trace. A `model` that is not the optimum gives a `ConvergenceWarning`.

    Args:
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        **objective: as in `covariance`, but for `firth` and `loss_fn`. Weights are frequencies.
    """
    problem = read_bayesian_fit("posterior", model, X, y, objective, "firth")
    check_matrix_size(problem.size, "posterior", "Use `laplace_samples`, or fewer features.")
    parts, verdict, is_identified = ask(_posterior, problem, model)
    report(verdict, problem, model, X, warns=False)
    report_unidentified("posterior", is_identified)
    report(verdict, problem, model, X)
    earlier = prior_among(objective.get("penalty"))
    if earlier is not None and not is_outside_any_trace(()):  # A scan's carry keeps its structure.
        return factored_prior(*parts, earlier._encoder, earlier._labels)
    return factored_prior(*parts, encoder_of(model.encoder, X) or (earlier and earlier._encoder))


class _HoldShifts(SmoothTerm):
    """A slight ridge on the shifts of all classes.

    They change no probability. But left all but flat, their rounding would be a way out for the
    next fit.
    """

    strength: Float[Array, " p"]

    def value(self, theta: Theta) -> Scalar:
        return (self.gradient(theta) * theta).sum() / 2

    def gradient(self, theta: Theta) -> Theta:
        return self.stiffness(theta) * theta.mean(0)

    def stiffness(self, theta: Theta) -> Theta:
        return jnp.broadcast_to(self.strength, theta.shape)

    def covers(self, p: int) -> Bool[Array, " p"]:
        return jnp.zeros(p, bool)


@stage
def _posterior(fitted: Fitted) -> tuple[tuple[Array, Array, Array, Array], Verdict, Array]:
    problem, model = fitted.problem, fitted.model
    objective, theta = in_the_limit(fitted), fitted.theta
    if objective.loss.by_class:
        hessian, _ = hessian_at(*lax.stop_gradient((objective, fitted.survey, theta)))
        held = *objective.penalty.smooth, _HoldShifts(_SHIFT_SHARE * hessian.diagonal.mean(0))
        objective = objective.replace(penalty=objective.penalty.replace(smooth=held))
    basis = whitening_basis(objective, theta, problem)
    information, (center, scale) = invert(objective, theta, basis, problem), objective.design.frame

    # With V H V' = M, the Hessian H is B' M B for B = M^-1 V H. No vector is inverted, and none of
    # these products cancels more than the columns themselves do.
    fixed = lax.stop_gradient((objective, theta))
    images = sum(images_at(*fixed, problem)(basis.vectors, basis.contrasts)) * scale
    # Rotated, B and M are each a continuous function of the rows, as a derivative of M needs.
    inverse, rotation = lax.stop_gradient(information.inverse), basis.rotation
    root = matmul(rotation, inverse, images.reshape(theta.size, -1))
    is_identified = information.is_complete(fitted, theta.size)
    middle = problem.total_weight() * matmul(rotation, information.hessian, rotation.T)
    middle = jnp.where(is_identified, middle, jnp.nan)
    mean = pack(model).astype(theta.dtype)
    parts = middle, mean, root, jnp.broadcast_to(center, theta.shape).ravel()
    return parts, fitted.verdict(), is_identified
