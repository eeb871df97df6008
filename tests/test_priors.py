"""Priors on the whole model, posteriors that carry over, and strengths for each class."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close, fit_quietly, make_mesh, synthetic, thorough

import logitax as lgx

OPTIMISED = True
X, y = synthetic()


def coefficients(model):
    return np.concatenate([model.weights, model.bias[..., None]], -1)


def test_a_prior_is_weighed_against_the_total_loss_and_covers_the_bias():
    far, mean = X + np.array([0, 0, 0, 2000, 0]), np.linspace(0, 1e-3, 6)
    for precision, weight, labels in [
        (np.arange(1.0, 7), np.arange(200) % 3, y),
        (np.r_[np.ones(5), 0], np.ones(200), y),
        (np.ones(6), np.ones(200), 0 * y),
        (np.ones(6), np.zeros(200), y),
    ]:
        result = lgx.fit(far, labels, sample_weight=weight, penalty=lgx.Prior(precision, mean))
        expected, hessian, _ = reference.laplace(far, labels, precision, mean, weight)
        error = coefficients(result.model) - expected
        assert result.converged and error @ hessian @ error < 1e-5
    assert result.loss == 0 and (coefficients(result.model) == np.float32(mean)).all()

    weak, flat = (lgx.Prior(np.r_[least, np.ones(5)], mean) for least in (1e-3, 0))
    separating = np.c_[y * (np.arange(200) < 20), X[:, 1:]]
    assert lgx.fit(separating, y, penalty=weak).converged
    assert fit_quietly(separating, y, penalty=flat).status == lgx.Status.SEPARATED
    assert fit_quietly(X, 0 * y, penalty=lgx.Prior(np.r_[np.ones(5), 0], mean)).status == 5
    with pytest.raises(ValueError, match="In Prior, `precision`"):
        lgx.fit(X, y, penalty=lgx.Prior(-np.ones(6), mean))
    with pytest.raises(ValueError, match=r"`precision` must have shape \(\) or \(6,\)"):
        lgx.fit(X, y, penalty=lgx.Prior(np.ones(5)))


@pytest.mark.slow
@pytest.mark.parametrize("k", [None, thorough(3)])
def test_updates_in_a_scan_match_float64_on_a_column_far_from_zero(k):
    X, y = synthetic(240, 3, k)
    X = np.float32(X * [1, 5, 1e-2] + [0, 2e4, 0]).reshape(4, 60, 3)
    y, weights, size = y.reshape(4, 60), np.ones((4, 60)) * [[0], [1], [1], [1]], 4 * (k or 1)
    weights[3, 1:] = 0

    def update(prior, batch):
        X, y, weight = batch
        options = dict(sample_weight=weight, penalty=prior, n_classes=k)
        result = lgx.fit(X, y, **options)
        return lgx.posterior(result.model, X, y, **options), result

    mean, precision = np.zeros((k, 4) if k else 4), np.diag(np.tile([1, 1, 1e-3, 1e-8], k or 1))
    last, results = jax.lax.scan(update, lgx.Prior(precision, mean), (X, y, weights))
    assert results.converged.all()
    for i, result in enumerate(results):
        labels = np.eye(k)[y[i]] if k else y[i]
        mean, precision, _ = reference.laplace(X[i], labels, precision, mean, weights[i])
        error = (coefficients(result.model) - mean).reshape(size)
        assert error @ precision @ error < 1e-4  # A hundredth of a standard deviation.
    unit = np.diag(precision) ** -0.5
    assert_close(
        np.asarray(last.precision) * unit * unit[:, None], precision * unit * unit[:, None], 1e-3
    )


@pytest.mark.slow
def test_draws_with_no_rows_are_the_priors_own():
    precision = np.eye(6) + 1
    options = dict(penalty=lgx.Prior(precision, 1.0), l2=3.0)
    model = lgx.fit(X[:0], y[:0], **options).model
    draws = coefficients(
        lgx.laplace_samples(jax.random.key(0), model, X[:0], y[:0], 20_000, **options)
    )
    assert_close((draws.mean(0), np.cov(draws.T)), (np.ones(6), np.linalg.inv(precision)), 0.03)


@pytest.mark.slow
def test_a_prior_under_grad_on_shards_and_along_a_path():
    def first(X, y, scale, **options):
        return lgx.fit(X, y, penalty=lgx.Prior(scale, 0.5), **options).model.weights[0]

    def expected(scale):
        return reference.laplace(X, y, np.full(6, scale), 0.5)[0][0]

    mesh, rows = make_mesh((4,), ("rows",)), jax.P("rows")
    sharded = jax.shard_map(
        lambda *args: first(*args, axis_name="rows"),
        mesh=mesh,
        in_specs=(rows, rows, jax.P()),
        out_specs=jax.P(),
    )
    data = jax.device_put((X, y), jax.NamedSharding(mesh, rows))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.value_and_grad(sharded, 2))(*data, 9.0)
    assert_close(found, (expected(9), (expected(9.01) - expected(8.99)) / 0.02), 1e-3)
    path = lgx.fit_path(X, y, 3, vary=lgx.Prior(2.0, 0.5))
    assert_close(
        path.fits.model.weights[:, 0],
        np.array([expected(2 * s) for s in np.asarray(path.lambdas)]),
        1e-3,
    )


@pytest.mark.slow
def test_strengths_for_each_class():
    X, y = synthetic(k=3)
    l2, l1 = np.random.default_rng(0).random((2, 3, 5)) * [[[0.1]], [[0.05]]]
    model = lgx.fit(X, y, n_classes=3, l2=l2, l1=l1).model
    w = np.asarray(model.weights)
    slope = (np.asarray(lgx.predict_proba(model, X)) - np.eye(3)[y]).T @ X / 200 + l2 * w
    assert (w == 0).any() and (abs(slope) < l1)[w == 0].all()
    assert abs(slope + l1 * np.sign(w))[w != 0].max() < 1e-4
    with pytest.raises(ValueError, match=r"`l1` of shape \(k, d\) and Bounds"):
        lgx.fit(X, y, n_classes=3, l1=l1, penalty=lgx.Bounds(0))


@pytest.mark.slow
@pytest.mark.thorough
def test_rounding_turns_no_basis_so_a_checkpoint_keeps_the_gradient():
    def learn(rate):
        objective = dict(l2=1e-3, sample_weight=jnp.exp(-rate * np.linspace(0, 1, 200)))
        model = lgx.fit(X, y, **objective).model
        table = lgx.summary(model, X, y, weights_are="frequencies", **objective)
        draws = lgx.laplace_samples(jax.random.key(0), model, X, y, 2, **objective)
        return lgx.posterior(model, X, y, **objective), table.factor, draws

    assert_close(learn(0.500001), learn(0.5), 1e-3)

    def remembered(rate, update):
        return update(rate)[0].precision[0, 1]

    slope = jax.jit(jax.grad(remembered), static_argnums=1)(0.5, jax.checkpoint(learn))
    assert_close(slope, (remembered(0.51, learn) - remembered(0.49, learn)) / 0.02, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "mean", "precision"), [(3, 100, 0.1), thorough(None, 2000, 1e4)])
def test_a_prior_on_the_bias_alone_beside_columns_far_from_zero(k, mean, precision):
    table, labels = synthetic(k=k)
    table = np.float32(table + mean * np.array([0, 1, 0, 0.25, 0]))
    options = dict(n_classes=k, penalty=lgx.Prior(np.eye(6)[-1] * precision))
    fit = lgx.fit(table, labels, **options)
    with jax.enable_x64(True):
        assert_close(fit.loss, lgx.fit(np.float64(table), labels, **options).loss, 1e-6)


@pytest.mark.slow
def test_a_priors_grid_ignores_standardize_as_the_prior_does():
    table, labels = synthetic()
    grids = [
        lgx.fit_path(1e3 * table, labels, 3, vary=lgx.Prior(1.0), standardize=each).lambdas
        for each in (False, True)
    ]
    assert_close(grids[0] / grids[1], np.ones(3), 1e-5)


def test_a_stack_of_diagonal_priors_is_no_matrix():
    with pytest.raises(ValueError, match="not a stack of diagonals"):
        lgx.fit(*synthetic(), penalty=jax.vmap(lgx.Prior)(jnp.ones((6, 6))))


def test_labels_without_rows_are_refused():
    with pytest.raises(ValueError, match="no rows"):
        lgx.fit(X[:0], y, penalty=lgx.Prior(1.0))


@pytest.mark.slow
def test_a_posterior_beside_a_ridge_on_the_bias_is_the_gaussian_that_it_shows(float64):
    table = np.float64(X) + 5
    model = lgx.fit(table, y, l2=0.1).model
    prior = lgx.posterior(model, table, y, l2=0.1)

    def evidence(penalty):
        options = dict(penalty=penalty, l2=0.1, penalize_bias=True)
        return lgx.log_evidence(lgx.fit(table, y, **options).model, table, y, **options)

    assert_close(evidence(prior), evidence(lgx.Prior(prior.precision, prior.mean)), 1e-8)
