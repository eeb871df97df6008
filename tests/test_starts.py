"""Whatever a fit starts from, it ends, and it claims no more than is true."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, logit
from support import assert_close, fit_quietly, thorough

import logitax as lgx

pytestmark = pytest.mark.slow


def unscaled(seed):
    """A table on which weights of about one saturate every row, its labels, and such a model."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(300, 6))
    X = np.float32((z + 3 * rng.integers(2, size=6)) * 10 ** rng.uniform(-2, 8, 6))
    start = lgx.LogisticRegression(rng.normal(size=6), rng.normal())
    return X, rng.random(300) < expit(z[:, 0] - z[:, 1]), start


@pytest.mark.parametrize(
    "options",
    [
        dict(l2=0.1, penalty=lgx.GroupLasso(1e-3, np.arange(6) // 2), standardize=True),
        dict(firth=True),
        thorough(dict(l1=1e-3)),
        thorough(dict(penalty=lgx.Prior(1.0))),
    ],
    ids=["group", "firth", "lasso", "prior"],
)
def test_a_start_that_saturates_the_rows_gives_the_usual_fit(options):
    for seed in range(20):
        X, y, start = unscaled(seed)
        assert_close(lgx.fit(X, y, init=start, **options).loss, lgx.fit(X, y, **options).loss, 1e-5)


def test_only_the_lanes_with_a_bad_start_leave_it():
    X, y, start = unscaled(0)
    best = lgx.fit(X, y, l2=0.1)
    starts = jax.tree.map(lambda *lanes: np.float32(lanes), start, best.model)
    fits = jax.jit(jax.vmap(lambda init: lgx.fit(X, y, l2=0.1, init=init)))(starts)
    assert fits.converged.all() and fits.steps[1] <= 2
    assert_close(fits.loss, np.full(2, best.loss), 1e-6)


def test_a_loss_that_stalls_far_from_its_optimum_is_not_called_separated():
    for seed in range(100):
        X, y, start = unscaled(seed)
        result = fit_quietly(X, y, l2=0.1, init=start, loss_fn=optax.sigmoid_binary_cross_entropy)
        assert result.status != lgx.Status.SEPARATED


def test_a_weight_leaves_its_bound_in_a_column_with_huge_outliers():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=600)
        y = rng.random(600) < expit(2 * x)
        outliers = np.r_[np.full(10, 1e9), x[10:]], np.r_[np.ones(10), y[10:]]
        fitted = lgx.fit(outliers[0][:, None], outliers[1], penalty=lgx.Bounds(0.5)).model
        assert_close(fitted.weights, lgx.fit(x[10:, None], y[10:]).model.weights, 1e-3)


def test_a_weak_ridge_brings_a_start_back_along_a_total_of_columns():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        counts = rng.poisson(500, (600, 2))
        table, labels = np.c_[counts, counts.sum(1)], rng.random(600) < 0.3
        # As good as no model, so that it is not simply left.
        start = lgx.LogisticRegression(np.array([1.0, 1, -1]), logit(labels.mean()))
        weights = lgx.fit(table, labels, l2=1e-9, init=start).model.weights
        assert abs(weights @ start.weights) < 1e-4


@pytest.mark.parametrize(
    ("d", "options"),
    [(4, dict(l2=1e9, solver=lgx.Newton())), (600, dict(l2=1.0, l1=10.0))],
    ids=["newton", "working_sets"],
)
def test_a_softmax_whose_optimum_has_no_weights_ends_from_a_bad_start(d, options):
    rng = np.random.default_rng(0)
    start = lgx.SoftmaxRegression(50 * rng.normal(size=(3, d)), np.zeros(3))
    table, labels = rng.normal(size=(200, d)), np.arange(200) % 3
    result = lgx.fit(table, labels, n_classes=3, init=start, **options)
    assert result.converged and np.abs(result.model.weights).max() < 1e-6
