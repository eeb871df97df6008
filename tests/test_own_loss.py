"""Users' own losses, against statsmodels and float64 optima."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import statsmodels.api as sm
from jax.scipy.special import log_ndtr
from scipy.special import expit, logsumexp
from sklearn.datasets import load_wine
from support import (
    assert_close,
    fit_quietly,
    gap_to_float64,
    rare_amounts,
    synthetic,
    working_women,
)

import logitax as lgx

OPTIMISED = True
X, y = synthetic()


def probit(logits, labels):
    return -labels * log_ndtr(logits) - (1 - labels) * log_ndtr(-logits)


@pytest.mark.slow
def test_probit_gives_statsmodels_coefficients_and_errors():
    X, y = working_women()
    peer = sm.Probit(y, np.c_[X.astype(float), np.ones(len(y))]).fit(
        disp=0, tol=1e-12, cov_type="HC0"
    )
    table = lgx.summary(lgx.fit(X, y, loss_fn=probit).model, X, y, loss_fn=probit, kind="robust")
    assert (np.abs(table.estimate - peer.params) < 3e-3 * peer.bse).all()
    np.testing.assert_allclose(table.standard_error, peer.bse, rtol=2e-3)
    assert_close(table.aic, peer.aic, 1e-5)
    for labels in X[:, 2] > 40, y | (X[:, 9] == 1):  # Complete separation, and by one dummy.
        assert fit_quietly(X, labels, loss_fn=probit).status == lgx.Status.SEPARATED


def least_focal_loss(gamma):
    def value(theta):
        p = expit((2 * y - 1) * (X @ theta[:-1] + theta[-1]))
        return -((1 - p) ** gamma * np.log(p)).mean()

    return scipy.optimize.minimize(value, np.zeros(6), jac="3-point", options=dict(gtol=1e-10))


@pytest.mark.slow
@pytest.mark.thorough
def test_focal_loss_with_its_gamma_mapped_and_differentiated():
    def first_weight(gamma, labels):
        result = lgx.fit(
            X, labels, loss_fn=functools.partial(optax.sigmoid_focal_loss, gamma=gamma)
        )
        return result.model.weights[0], result

    gammas, labels = np.array([0.5, 2, 5, 2]), np.stack([y, y, y, X[:, 0] > 0])
    slopes, fits = jax.vmap(jax.grad(first_weight, has_aux=True))(gammas, labels)
    assert fits.converged.tolist() == [True, True, True, False]
    for gamma, slope, fit in zip(gammas[:3], slopes, fits, strict=False):
        assert_close(fit.loss, least_focal_loss(gamma).fun, 1e-6)
        lower, upper = (least_focal_loss(gamma + step).x[0] for step in (-0.01, 0.01))
        assert_close(slope, (upper - lower) / 0.02, 1e-2)


def z_loss(factor):
    """It keeps the logits near zero, and curves along their shift by only twice its factor."""
    return lambda z, y: optax.softmax_cross_entropy(z, y) + factor * jax.nn.logsumexp(z, -1) ** 2


@pytest.mark.slow
def test_a_loss_that_barely_sees_the_shift_converges():
    X, y = synthetic(400, 16, k=4)

    def value(theta, factor):
        z = np.c_[X, np.ones(400)] @ (theta := theta.reshape(4, 17)).T
        total = logsumexp(z, 1)
        losses = total - z[np.arange(400), y] + factor * total**2
        return losses.mean() + 0.005 * (theta[:, :-1] ** 2).sum()

    fit = jax.jit(lambda factor: lgx.fit(X, y, n_classes=4, l2=0.01, loss_fn=z_loss(factor)))
    for factor in 1e-3, 1e-4:
        result = fit(factor)
        theta = np.float64(np.c_[result.model.weights, result.model.bias]).ravel()
        least = scipy.optimize.minimize(value, theta, (factor,), jac="3-point", tol=1e-10).fun
        assert result.converged and value(theta, factor) / least - 1 < 1e-8


@pytest.mark.slow
@pytest.mark.thorough
def test_the_derivative_in_a_factor_of_zero_that_would_see_the_shift(float64):
    X, y = synthetic(k=3)

    @jax.jit
    def weights(factor):
        options = dict(n_classes=3, l2=0.1, penalize_bias=True, loss_fn=z_loss(factor))
        return lgx.fit(X, y, **options).model.weights

    assert_close(jax.jacrev(weights)(0.0), (weights(1e-6) - weights(-1e-6)) / 2e-6, 1e-4)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("centre", [0, 20])
def test_no_last_shift_takes_the_logits_to_where_the_loss_sees_it(centre):
    X, y = synthetic(300, 3, k=4)
    X[0] *= 25
    X, l1 = 1e3 * (X + centre), 1e-6 * np.outer([1, 9, 1, 1], np.ones(3))

    def excess(cap):
        def loss_fn(z, y):
            return optax.softmax_cross_entropy(z, y) + (jax.nn.relu(abs(z) - cap) ** 2).sum(-1)

        result = lgx.fit(X, y, n_classes=4, l1=l1, loss_fn=loss_fn)
        return result.converged, lgx.loss(result.model, X, y, l1=l1, loss_fn=loss_fn) - result.loss

    converged, errors = jax.lax.map(excess, jnp.linspace(20, 40, 6))
    assert converged.sum() >= 3 and np.abs(errors[converged]).max() < 1e-5


@pytest.mark.slow
def test_no_last_shift_takes_the_logits_past_a_cap_where_the_loss_is_flat():
    X, y = synthetic(200, 3, k=3)
    X = np.column_stack([X, 1e4 * (np.arange(200) < 40)])
    options = {
        "penalty": lgx.Quadratic(1e-4, mean=0.01),
        "loss_fn": lambda z, y: optax.softmax_cross_entropy(z.clip(-50, 50), y),
    }
    result = lgx.fit(X, y, n_classes=3, **options)
    assert result.converged
    assert_close(lgx.loss(result.model, X, y, **options), result.loss, 1e-5)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("z_loss", [0, 1e-4])
def test_a_multiple_of_the_objective_has_the_same_optimum(z_loss):
    X, y = synthetic(200, 4, k=3)

    def fit(factor):
        def loss_fn(z, y):
            own = optax.softmax_cross_entropy(z, y) + z_loss * jax.nn.logsumexp(z, -1) ** 2
            return factor * own

        return lgx.fit(X, y, n_classes=3, l2=0.01 * factor, loss_fn=loss_fn)

    results = jax.lax.map(fit, jnp.array([1, 1e-7, 1e-3, 1e3, 1e6]))
    assert results.converged.all()
    assert np.abs(results.model.weights - results.model.weights[:1]).max() < 1e-4


@pytest.mark.slow
def test_a_loss_of_classes_may_cost_each_row_its_own_amount():
    X, y = synthetic(200, 4, k=3)
    y[20:] = X[20:, :3].argmax(1)  # Rounding shows where a class is nearly certain.
    costs = 10 ** np.random.default_rng(0).uniform(2, 5, 200)

    def loss_fn(z, y, cost):
        return cost * optax.softmax_cross_entropy(z, y)

    result = lgx.fit(X, y, n_classes=3, l2=1e-3 * costs.mean(), loss_fn=loss_fn, row_data=costs)
    weighted = lgx.fit(X, y, n_classes=3, l2=1e-3, sample_weight=costs)
    assert result.converged
    assert_close(result.model.weights, weighted.model.weights, 1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_loss_of_classes_converges_where_some_are_nearly_certain():
    for seed in range(4):
        table, labels = rare_amounts(seed)
        result = fit_quietly(
            table, labels, n_classes=4, l2=0.1, loss_fn=optax.softmax_cross_entropy
        )
        assert result.converged and gap_to_float64(result, table, labels, l2=0.1) < 1e-6


@pytest.mark.slow
def test_a_loss_of_classes_need_not_ignore_their_shift():
    X, y = load_wine(return_X_y=True)

    def blend(share):
        def loss_fn(logits, labels):
            each_alone = optax.sigmoid_binary_cross_entropy(logits, labels).sum(-1)
            return share * each_alone + (1 - share) * optax.softmax_cross_entropy(logits, labels)

        return lgx.fit(X, y, n_classes=3, l2=0.01, loss_fn=loss_fn)

    fits = jax.vmap(blend)(jnp.array([0.0, 1.0]))
    assert fits.converged.all()
    assert_close(fits[0].model, lgx.fit(X, y, n_classes=3, l2=0.01).model, 3e-3)
    alone = jax.vmap(lambda y: lgx.fit(X, y, l2=0.01))(np.eye(3)[y].T).model
    assert_close(fits[1].model, alone, 3e-3)


@pytest.mark.slow
def test_only_a_finite_local_minimum_is_converged():
    def fit(which, labels):
        def loss_fn(z, y):
            margin, log_loss = (2 * y - 1) * z, optax.sigmoid_binary_cross_entropy
            losses = [
                log_loss(z, 0.9 * y + 0.05),  # Smoothed labels have an optimum, even if separated.
                log_loss(z, y) - 2,
                jax.nn.sigmoid(-margin),  # This levels off, and so runs away.
                jnp.cos(z) + 2,  # The start is a maximum.
                jnp.maximum(1 - margin, 0) ** 2,
            ]
            return jax.lax.switch(
                which, [lambda each=each: each for each in losses] + [lambda: z * jnp.nan]
            )

        return lgx.fit(X, labels, loss_fn=loss_fn).status

    separated, fit = X[:, 0] > 0, jax.jit(fit)
    statuses = [fit(i, 1.0 * labels) for i, labels in enumerate([separated, y, y, y, separated, y])]
    assert [status == lgx.Status.CONVERGED for status in statuses] == [True, True] + [False] * 4
    assert statuses[-1] == lgx.Status.INVALID_INPUT


@pytest.mark.slow
@pytest.mark.thorough
def test_a_lasso_is_cross_validated_by_the_loss():
    options = dict(l1_ratio=1.0, folds=np.arange(200) % 2)
    own = lgx.cross_validate(X, y, 6, loss_fn=optax.sigmoid_binary_cross_entropy, **options)
    plain = lgx.cross_validate(X, y, 6, **options)
    assert_close((own.lambdas, own.scores), (plain.lambdas, plain.scores), 1e-3)


def test_a_function_whose_globals_change_is_read_anew():
    model, factor = lgx.LogisticRegression.zeros(5), [1.0]

    def loss_fn(logits, labels):
        return factor[0] * (logits - labels) ** 2

    for factor[0] in 1.0, 3.0:
        assert_close(lgx.loss(model, X, y, loss_fn=loss_fn), factor[0] * y.mean(), 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            dict(loss_fn=lambda z, y: probit(z, y).mean()),
            "`loss_fn` must give one loss for each row",
        ),
        (dict(loss_fn=optax.sigmoid_focal_loss, n_classes=2), "Sum over the classes"),
        (dict(loss_fn=lambda z, y: np.exp(z)), "`loss_fn` failed. It must be written in JAX"),
        (dict(loss_fn=probit, firth=True), "`firth=True` cannot be combined with `loss_fn`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lgx.fit(X, y, **options)


@pytest.mark.slow
def test_a_derivative_is_of_the_loss_as_it_was_when_fit_was_called():
    def first_weight(l2):
        factor = 1.0
        fit = lgx.fit(X, y, l2=l2, loss_fn=lambda z, y: factor * (jax.nn.softplus(z) - y * z))
        factor = 5.0
        return fit.model.weights[0]

    expected = jax.grad(lambda l2: lgx.fit(X, y, l2=l2).model.weights[0])(0.1)
    assert_close(jax.grad(jax.jit(first_weight))(0.1), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_padding_keeps_a_loss_that_is_infinite_at_zero_out_of_a_derivative():
    def first_weight(scale):
        def loss_fn(logits, labels):
            return (logits - scale * jnp.log(labels)) ** 2

        return lgx.fit(X, 0.1 + 0.8 * y, loss_fn=loss_fn).model.weights[0]

    assert_close(jax.grad(first_weight)(1.0), first_weight(1.0), 1e-3)  # It is linear.


@pytest.mark.slow
def test_a_class_that_is_always_masked_takes_no_part():
    for seed in range(10):
        X, y = synthetic(k=3, seed=seed)
        options = dict(n_classes=4, l2=0.1, offset=np.tile([0, 0, 0, -np.inf], (200, 1)))
        found = lgx.fit(X, y, loss_fn=optax.softmax_cross_entropy, **options)
        assert_close(found.model.weights, lgx.fit(X, y, **options).model.weights, 1e-3)


@pytest.mark.slow
def test_a_loss_that_rises_slowly_has_an_optimum():
    def smoothed(z, y):
        y = y * (1 - 1e-5) + 5e-6
        return y * jax.nn.softplus(-z) + (1 - y) * jax.nn.softplus(z)

    labels = np.r_[np.ones(30), np.arange(170) % 2]
    fit = lgx.fit(np.arange(200)[:, None] < 30, labels, loss_fn=smoothed)
    assert fit.converged
    assert_close(fit.model.weights, np.log([2e5]), 1e-2)
