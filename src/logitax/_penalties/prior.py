"""A Gaussian prior on the weights and the bias, weighed against the total loss.

A float32 matrix cannot hold the precision of a bias beside a column far from zero. So a posterior
is kept as B' M B in columns less a centre, where M is well conditioned.
"""

from collections.abc import Iterator
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.arrays import as_floats, as_parameter
from .._core.exact import about, add_to_last
from .._core.kernels import contract, identity
from .._core.labels import Labelled, labels_of
from .._core.transforms import numpy_promotion
from .quadratic import is_definite, is_semi_definite
from .root import root_of
from .term import Scalar, SmoothTerm, Theta, not_negative


class Prior(Labelled):
    """A Gaussian on a model's `p` coefficients: the weights and then the bias, in your own units.

    It is a `penalty` that is weighed against the total loss, not the mean, so it means the same as
    rows arrive. With no weight on any row, a fit gives its mean. `posterior` makes the next one.

    Args:
        precision: `()`, a diagonal `(p,)`, or a positive semi-definite matrix `(p, p)`. A softmax's
            classes share those; or it is `(k * p, k * p)`, class by class.
        mean: `()`, `(p,)` or `(k, p)`.
    """

    _middle: Any
    mean: Any
    _basis: Any  # Zeros stand for the identity, so that a gradient's `precision` reads rightly.
    _center: Any
    _encoder: Any = eqx.field(static=True, default=None)  # A posterior's, from a frame.

    def __init__(self, precision: Any, mean: Any = 0.0):
        self._middle, self.mean = as_parameter(precision, "precision"), as_parameter(mean, "mean")
        self._basis = self._center = self._encoder = None
        self._labels = labels_of(precision, mean)
        if len(shape := self._middle.shape) > 1 and shape[-1] == shape[-2]:
            self._basis, self._center = (
                np.zeros(s, self._middle.dtype) for s in (shape, shape[:-1])
            )
            if not self.mean.ndim:
                self.mean = self.mean + np.zeros(shape[:-1], self.mean.dtype)

    @property
    @numpy_promotion()
    def precision(self) -> Any:
        """As given. That of a `posterior` is rounded here, so pass on the whole `Prior` instead."""
        if self._basis is None or self._basis.ndim < 2:
            return self._middle
        stack, p = self._basis.shape[:-1], self.mean.shape[-1]
        basis = _or_identity(self._basis).reshape(*stack, -1, p)
        basis += basis[..., -1:] * self._center.reshape(*stack[:-1], 1, -1, p)
        basis = basis.reshape(self._basis.shape).astype(self._middle.dtype)
        return contract(
            "...ap,...aq->...pq", basis, contract("...ab,...bq->...aq", self._middle, basis)
        )

    def __repr__(self) -> str:
        return (
            f"Prior(precision={eqx.tree_pformat(self._middle)}, mean={eqx.tree_pformat(self.mean)})"
        )


def factored_prior(
    middle: Array, mean: Array, basis: Array, center: Array, encoder: Any, labels: Any = ()
) -> Prior:
    prior = object.__new__(Prior)
    vars(prior).update(_middle=middle, mean=mean, _basis=basis, _center=center)
    vars(prior).update(_encoder=encoder, _labels=labels)
    return prior


class PriorTerm(SmoothTerm):
    """`strength` times `u' middle u / 2`, for u the coefficients less the mean, in the `basis`.

    Attributes:
        scale: of the columns that the coefficients belong to.
        shift: the prior's centre less those columns'.
    """

    middle: Any
    mean: Any
    basis: Any
    scale: Any
    shift: Any
    strength: Any
    name: ClassVar[str] = "Prior"
    is_proximal: ClassVar[bool] = False
    is_quadratic: ClassVar[bool] = True
    reaches_bias: ClassVar[bool] = True

    @staticmethod
    def of(prior: Prior, shape: tuple[int, ...], dtype: Any) -> "PriorTerm":
        p, size = shape[-1], int(np.prod(shape))
        middle, mean = (as_floats(x, "a Prior's field", dtype) for x in (prior._middle, prior.mean))
        for name, given, shapes in (
            ("precision", middle, [(), (p,), (p, p), (size, size)]),
            ("mean", mean, [(), (p,), shape, (size,)]),
        ):
            is_stack = given is middle and given.ndim == 2 and prior._basis is None
            if given.shape not in shapes or is_stack:
                found = "a stack of diagonals" if is_stack else given.shape
                allowed = " or ".join(map(str, dict.fromkeys(shapes)))
                raise ValueError(
                    f"A Prior's `{name}` must have shape {allowed}, not {found}. It covers "
                    "the weights and then any bias. To try several, use `jax.vmap`."
                )
        basis, shift = None, np.zeros(p, dtype)
        if middle.ndim == 2:
            basis, shift = (
                as_floats(x, "a Prior's field", dtype) for x in (prior._basis, prior._center)
            )
        mean = mean.reshape(shape) if mean.size == size else mean + np.zeros(shape, dtype)
        return PriorTerm(middle, mean, basis, np.ones(p, dtype), shift[:p], np.ones((), dtype))

    @property
    def is_diagonal(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.basis is None

    @property
    def is_shared(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.basis is None or len(self.basis) == len(self.scale)

    @property
    def is_posterior(self) -> Bool[Array, ""]:
        return jnp.bool_(False) if self.basis is None else (self.basis != 0).any()

    def for_columns_divided_by(self, scale: Float[Array, " p"]) -> "PriorTerm":
        return self.replace(mean=self.mean * scale, scale=self.scale * scale)

    def for_columns_less(self, center: Float[Array, " p"]) -> "PriorTerm":
        return self.replace(mean=about(center, jnp.asarray(self.mean)), shift=self.shift - center)

    def standardized(self, deviations: Array, like: Array) -> "PriorTerm":
        return self

    def requirements(self, like: Array) -> Iterator[tuple[str, Bool[Array, ""]]]:
        term = lax.stop_gradient(self)
        sentence = "In Prior, `precision` must be finite and positive semi-definite."
        yield sentence, jnp.all(is_semi_definite(term.middle))
        yield "In Prior, `mean` must be finite.", jnp.isfinite(term.mean).all()

    def covers(self, p: int) -> Bool[Array, " p"]:
        term = lax.stop_gradient(self)
        covered = jnp.broadcast_to((term.strength > 0) & is_definite(term.middle), p)
        # A centred column's weight moves the bias of these columns, and not only the user's.
        is_dragged = (~covered & (term.shift != 0)).any() if term.is_diagonal else False
        return covered & ~(is_dragged & (np.arange(p) == p - 1))

    def value(self, theta: Theta) -> Scalar:
        u = self._into_basis(theta - self.mean)
        return self.strength * not_negative((u * self._weighed(u)).sum()) / 2

    def gradient(self, theta: Theta) -> Theta:
        force = self._weighed(self._into_basis(theta - self.mean))
        if self.basis is not None:
            force = contract("...a,ap->...p", force, self._fixed_basis).reshape(theta.shape)
        return self.strength * self._on_the_columns(force)

    def scatter(self, theta: Theta, noise: Theta) -> Theta:
        if self.basis is not None:
            return super().scatter(theta, noise)
        return self._on_the_columns(root_of(self.strength * self.middle) * noise)

    def stiffness(self, theta: Theta) -> Theta:
        if self.basis is None:
            diagonal = jnp.broadcast_to(self.middle, len(self.scale))
            diagonal += diagonal[-1] * self.shift**2
        else:
            basis = self._fixed_basis.reshape(len(self.basis), -1, len(self.scale))
            basis = (basis + basis[..., -1:] * self.shift).reshape(self.basis.shape)
            diagonal = (contract("ab,bp->ap", self.middle, basis) * basis).sum(0)
            diagonal = diagonal.reshape(*[-1] * (theta.ndim - 1), len(self.scale))
        return jnp.broadcast_to(self.strength * diagonal / self.scale**2, theta.shape)

    @property
    def _fixed_basis(self) -> Array:
        return _or_identity(lax.stop_gradient(self.basis))

    @property
    def _fixed_shift(self) -> Array:
        return lax.stop_gradient(self.shift)

    def _into_basis(self, change: Theta) -> Array:
        change = change / self.scale
        change = add_to_last(change, (change * self._fixed_shift).sum(-1))
        if self.basis is None:
            return change
        change = change if self.is_shared else change.ravel()
        return contract("ap,...p->...a", self._fixed_basis, change)

    def _on_the_columns(self, force: Theta) -> Theta:
        return (force + force[..., -1:] * self._fixed_shift) / self.scale

    def _weighed(self, u: Array) -> Array:
        if self.basis is None:
            return self.middle * u
        return contract("ab,...b->...a", (self.middle + self.middle.T) / 2, u)


def _or_identity(basis: Any) -> Array:
    is_plain = (basis == 0).all((-2, -1), keepdims=True)
    return jnp.where(is_plain, identity(basis.shape[-1]), basis)
