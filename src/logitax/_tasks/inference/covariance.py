"""The covariance of a fit's coefficients."""

import dataclasses
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.arrays import as_flag, number_labels, pad_last
from ..._core.control import when
from ..._core.kernels import diagonal_of
from ..._core.models import Model, pack
from ..._core.stages import constant, may_be, run, stage
from ..._core.transforms import Static, is_traced
from ..._designs import Span
from ..._input import check_alignment
from ..._likelihoods import Annotated
from ..._newton import check_matrix_size
from ..._objective import Problem
from .factor import Factor, is_reliable
from .fitted import Fitted, Verdict, ask, matmul, read_fit, report
from .information import (
    Information,
    in_the_limit,
    invert,
    is_void,
    reporter,
    unidentified,
    whitening_basis,
)
from .levels import factor_to_eliminate
from .sandwich import Meat, Units


def covariance(
    model: Model,
    X: Any,
    y: Any,
    *,
    kind: str = "model",
    clusters: Any = None,
    weights_are: str | None = None,
    small_sample: bool = False,
    **objective: Any,
) -> Float[Array, "size size"]:
    """The covariance of a fit's `p` coefficients, `(p, p)`: the weights first, the bias last.

    For a softmax it is `(k * p, k * p)`, class by class, and unpenalised coefficients sum to zero
    over the classes. A coefficient that the data do not identify, through collinearity or
    separation, has NaN in its row and column. So has one whose variance is only rounding.

    Outside a trace it gives a `ConvergenceWarning` if `model` is not at a finite optimum.

    Args:
        model: the fitted model.
        X: `(n, d)`, as given to `fit`.
        y: `(n,)` or `(n, k)`, as given to `fit`.
        kind: "model" is the inverse information, or with a penalty the Laplace approximation.
            "robust" is the sandwich estimator, HC0.
        clusters: `(n,)`, labels of groups whose rows may be correlated; needs the sandwich.
        weights_are: "frequencies", if a weight counts repeats of its row; or "sampling", for
            survey weights, which always get the design-based sandwich.
            It is required with a `sample_weight` that is not Boolean.
        small_sample: whether to correct the sandwich: HC1, or with clusters CR1.
        **objective: `l2`, `sample_weight`, `offset`, `penalize_bias`, `standardize`, `firth` and
            a smooth `penalty`, as given to `fit`. A `loss_fn` needs the sandwich.
    """
    options = dict(kind=kind, clusters=clusters, weights_are=weights_are, small_sample=small_sample)
    return cast(Array, infer(model, X, y, None, True, **options, **objective).covariance)


class Inference(NamedTuple):
    estimate: Float[Array, "*k p"]
    covariance: Float[Array, "size size"] | None  # None if a factor was eliminated.
    variance: Float[Array, " size"]
    factor: Factor
    log_likelihood: Float[Array, ""]
    degrees_of_freedom: Float[Array, ""]
    observations: Float[Array, ""]
    verdict: Verdict
    penalised: Bool[Array, ""]
    has_constant_column: Bool[Array, ""]
    one_cluster: Bool[Array, ""]


class _Method(eqx.Module):
    """`reference` is the class that the others are reported against, if any."""

    units: Units
    sandwich: bool = eqx.field(static=True)
    small_sample: bool = eqx.field(static=True)
    reference: int | None = eqx.field(static=True)
    eliminated: Span | None = eqx.field(static=True)


def infer(
    model: Any,
    X: Any,
    y: Any,
    against: int | None,
    wants_matrix: bool,
    /,
    *,
    kind: str = "model",
    clusters: Any = None,
    small_sample: Any = False,
    **objective: Any,
) -> Inference:
    problem = read_fit("A covariance", model, X, y, objective)
    limited = "A covariance", "Use `laplace_samples`, or fewer features."
    span = (
        check_matrix_size(problem.size, *limited)
        if wants_matrix
        else factor_to_eliminate(problem, *limited)
    )
    are_sampled = _are_sampled(objective.get("sample_weight"), objective.get("weights_are"))
    sandwich = _check_method(problem, kind, clusters, are_sampled, small_sample)
    if clusters is not None:
        check_alignment(X, y, objective | dict(clusters=clusters))
        clusters = _number_clusters(clusters, problem.X.shape[0])
    method = _Method(Units(clusters, are_sampled), sandwich, bool(small_sample), against, span)
    inference = ask(_inference, problem, model, method)
    if not is_traced(inference.one_cluster) and inference.one_cluster:
        raise ValueError(
            "`clusters` puts all rows that have weight in one cluster, whose errors cancel at "
            "the optimum. Use a finer grouping, or leave `clusters` out."
        )
    report(inference.verdict, problem, model, X, warns=wants_matrix)
    return inference


def _are_sampled(sample_weight: Any, weights_are: str | None) -> bool:
    if weights_are is None and sample_weight is not None:
        traced = is_traced(sample_weight)
        if (jnp if traced else np).asarray(sample_weight).dtype != bool:
            raise ValueError(
                "Standard errors depend on what `sample_weight` means. Pass "
                "`weights_are='frequencies'` if a weight counts identical rows or trials, or "
                "`weights_are='sampling'` for survey weights and any others. A Boolean mask needs "
                "neither."
            )
    return weights_are == "sampling"


def _check_method(
    problem: Problem, kind: Any, clusters: Any, are_sampled: bool, small_sample: Any
) -> bool:
    """Whether the sandwich is asked for."""
    if kind not in ("model", "robust"):
        raise ValueError(f"`kind` must be 'model' or 'robust', not {kind!r}.")
    sandwich = kind == "robust" or are_sampled
    needs_sandwich = {
        "clusters": clusters is not None,
        "small_sample": as_flag(small_sample, "small_sample"),
        "loss_fn": not problem.likelihood.is_log_loss,  # Its curvature is no information.
    }
    for name, given in needs_sandwich.items():
        if given and not sandwich:
            raise ValueError(f"`{name}` needs `kind='robust'`.")
    return sandwich


def _number_clusters(clusters: Any, n: int) -> Any:
    if np.shape(clusters) != (n,):
        raise ValueError(f"`clusters` must have shape ({n},), not {np.shape(clusters)}.")
    if is_traced(clusters):
        return run(_renumber, clusters, staged=False)  # That lets them be sharded.
    return number_labels(clusters, "clusters")


def _renumber(clusters: Array) -> Array:
    """A missing label leaves one cluster, which gives no errors."""
    places = jnp.unique(clusters, return_inverse=True, size=len(clusters))[1]
    return jnp.where(jnp.isnan(clusters).any(), 0, places)


def _inference(fitted: Fitted, method: _Method) -> Inference:
    if (clusters := method.units.clusters) is not None:
        units = Units(pad_last(clusters, fitted.problem.X.shape[0]), method.units.are_sampled)
        method = dataclasses.replace(method, units=units)
    rank: Any = np.int32(0)
    if may_be(fitted.separated, True):
        rank = _rank_if_separated(constant(fitted), Static(method.eliminated))
    return _estimate(fitted, method, rank)


@stage
def _rank_if_separated(fitted: Fitted, eliminated: Static) -> Array:
    """The number of coefficients, less collinear ones. One that runs off was still estimated."""
    objective, zeros = fitted.objective(), jnp.zeros_like(fitted.theta)
    if (offset := objective.rows.offset) is not None:  # Only its masks bear on the rank.
        rows = objective.rows._replace(offset=objective.loss.log_loss.masks_of(offset))
        objective = objective.replace(rows=rows)
    rows = objective.rows._replace(y=Annotated.plain(objective.rows.y))
    objective = objective.replace(loss=objective.loss.log_loss, rows=rows)

    def rank() -> Array:
        return whitening_basis(objective, zeros, fitted.problem, eliminated.value).rank

    return when(fitted.separated, rank, jnp.int32(0))


@stage
def _estimate(fitted: Fitted, method: _Method, rank: Array) -> Inference:
    problem, theta, survey, units = fitted.problem, fitted.theta, fitted.survey, method.units
    objective = in_the_limit(fitted)
    basis, meat = whitening_basis(objective, theta, problem, method.eliminated), None
    if method.sandwich:
        meat = Meat(problem, objective, theta, basis, units, fitted.stationary)
        basis = meat.principal_axes(basis)
    information = invert(objective, theta, basis, problem)

    counted = objective.design.restore(objective.rows.weight) > 0
    observations = counted.sum(dtype=theta.dtype) if units.are_sampled else problem.total_weight()
    n_clusters = jnp.asarray(2, theta.dtype)
    if units.clusters is not None:
        sizes = jax.ops.segment_sum(counted.astype(theta.dtype), units.clusters, len(counted))
        n_clusters = (sizes > 0).sum(dtype=theta.dtype)
    if meat is None:
        factor = information.factor(information.inverse / observations, of_levels=1 / observations)
    else:
        factor = _sandwich(information, meat, method, observations, n_clusters)

    void = is_void(fitted) | (n_clusters < 2)
    unknown = unidentified(fitted, basis, method.reference) | void
    if factor.unknown_levels is not None:
        unknown |= factor.unknown_levels > 0
    variance, matrix, rounding = _in_users_terms(information, factor, method, observations)
    unknown = unknown.ravel() | ~is_reliable(variance, rounding)
    if matrix is not None:
        matrix = jnp.where(unknown | unknown[:, None], jnp.nan, (matrix + matrix.T) / 2)

    fixed = lax.stop_gradient(objective)
    is_constant = (survey.variances == 0) & ~fixed.is_free_bias
    is_constant &= (survey.means != 0) | (fixed.design.frame.center != 0)
    penalised = ~objective.idle_shifts(theta)
    loss = fitted.objective().mean_loss(theta)
    estimate = reporter(objective, theta, method.reference)(given := pack(fitted.model))
    if method.reference is None:  # A class with no rows keeps the bias that rules it out.
        estimate = jnp.where(fixed.loss.without_absent(jnp.ones_like(theta)) > 0, estimate, given)
    return Inference(
        estimate=estimate,
        covariance=matrix,
        variance=jnp.where(unknown, jnp.nan, variance),
        factor=factor._replace(middle=jnp.where(void, jnp.nan, factor.middle)),
        log_likelihood=jnp.where(fitted.valid, -observations * loss, jnp.nan),
        degrees_of_freedom=information.effective_size + jnp.maximum(rank - basis.rank, 0),
        observations=observations,
        verdict=fitted.verdict(unknown.all()),
        penalised=penalised.any(),
        has_constant_column=fixed.has_free_bias & (is_constant & ~penalised).any(),
        one_cluster=fitted.valid & (n_clusters < 2),
    )


def _sandwich(
    information: Information, meat: Meat, method: _Method, observations: Array, n_clusters: Array
) -> Factor:
    basis, inverse, size = information.basis, information.inverse, information.effective_size
    middle = matmul(inverse, meat.in_basis(basis), inverse)
    if method.small_sample:  # HC1, or CR1 (MacKinnon and White, 1985; Cameron and Miller, 2015).
        correction = observations / (observations - size)
        if method.units.clusters is not None:
            correction *= n_clusters / (n_clusters - 1) * (observations - 1) / observations
        middle *= jnp.where(observations > size + 1e-3, correction, jnp.nan)
    return information.factor(middle, meat.rounding(basis, diagonal_of(information.data)), None)


def _in_users_terms(
    information: Information, factor: Factor, method: _Method, observations: Array
) -> tuple[Array, Array | None, Array]:
    """The reported coefficients' variances, their matrix, and the rounding in those variances."""
    objective, theta, basis = information.objective, information.theta, information.basis
    # Under a ridge no score has a part along the shift of all classes, so a sandwich has none.
    lacks_shift = method.sandwich and objective.penalty.is_elastic_net
    wants_contrasts = lacks_shift or method.reference is not None
    report = jax.vmap(reporter(objective, theta, method.reference))
    vectors = report(objective.to_user(basis.contrasts))
    if objective.loss.by_class and not wants_contrasts:
        # The bias takes up the other columns' shifts, which would leave it only their rounding.
        whole = objective.to_user(basis.vectors)
        vectors = jnp.where(objective.idle_shifts(theta), vectors, whole)
    to_user = vectors.reshape(len(vectors), -1)
    images = matmul(factor.middle, to_user)
    variance, matrix = (to_user * images).sum(0), None
    if basis.levels is None:
        matrix = matmul(to_user.T, images)
    else:
        own = report(basis.levels.contrasts if wants_contrasts else basis.levels.vectors)
        variance += (own * own).sum(0).ravel() / observations
    return variance, matrix, matmul(factor.rounding, to_user**2)
