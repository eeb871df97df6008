"""`fit_path` and `cross_validate` against separate fits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from sklearn.datasets import load_breast_cancer, load_wine
from support import assert_close, make_mesh, replaced, synthetic, thorough

import logitax as lgx

X, y = synthetic()


@pytest.mark.slow
def test_a_grid_comes_back_in_its_own_order_and_has_derivatives(capsys):
    grid = np.array([0.1, 0.0, 1.0, 0.1, 0.08, 0.01])

    def total(grid):
        path = lgx.fit_path(X, y, grid, progress=True)
        return path.fits.loss.sum(), path

    slopes, path = jax.jit(jax.grad(total, has_aux=True))(grid)
    assert_close(path.lambdas, grid, 1e-7)
    for l2, result, slope in zip(grid, path.fits, slopes, strict=True):
        assert reference.gap(result, X, y, l2=l2) < 1e-6
        assert_close(slope, (result.model.weights**2).sum() / 2, 1e-3)
    jax.effects_barrier()
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [2.0, np.array([0, 1, 1, 3, 0.5])])
def test_the_lasso_grid_starts_where_the_last_weight_vanishes(factor):
    unscaled, offset = X * [1, 30, 1, 1, 1] + 5, None if np.isscalar(factor) else X[:, 2]
    path = lgx.fit_path(unscaled, y, 30, l1_ratio=0.8, penalty_factor=factor, offset=offset)
    penalised = np.broadcast_to(factor, 5) > 0
    assert not path.fits.model.weights[0, penalised].any()
    offset = 0 if offset is None else offset
    top = 0.8 * factor * float(path.lambdas[0])
    assert (
        reference.kkt_violation(path.fits[0].model, unscaled, y, 0.995 * top, 0, None, offset)[0]
        > 1e-3
    )
    for lam, result in zip(np.asarray(path.lambdas), path.fits, strict=True):
        l1, l2 = lam * 0.8 * factor, lam * 0.2 * factor
        assert (
            reference.kkt_violation(result.model, unscaled, y, l1, l2, None, offset)[0]
            < 2e-3 * lam + 2e-5
        )


def test_the_lasso_grid_reaches_the_smallest_column_and_is_kept_for_even_ones():
    def path(scales):
        return jax.device_get(lgx.fit_path(X * scales, y, 30, l1_ratio=1.0))

    even = path([1, 2, 1, 0.5, 1]).lambdas
    np.testing.assert_allclose(even[-1] / even[0], 1e-4, rtol=1e-5)
    scales = np.array([1e5, 1, 1e-3, 1, 1])
    assert_close(
        path(scales).fits.model.weights[-1] * scales, reference.optimum(X, y).weights, 2e-3
    )


def test_a_score_that_is_still_falling_at_the_weakest_penalty_is_reported():
    for grid in [100, 30, 10], [1e3, 1e4, 3e3], [1, 0.3, 0.1]:
        with pytest.warns(UserWarning, match="weakest tried"):
            lgx.cross_validate(X, y, grid)
    assert lgx.cross_validate(X, y, [1, 0.1, 0]).best_lambda == 0  # Nothing is weaker.
    assert lgx.cross_validate(X, y, [1, 1e-2, 1e-6]).fit.converged


def test_the_ridge_grid_spans_from_no_model_to_no_penalty():
    weights = lgx.fit_path(X * 100, y, 20).fits.model.weights
    free = reference.optimum(X * 100, y).weights
    assert np.abs(weights[0]).max() < 0.05 * np.abs(free).max()
    assert_close(weights[-1], free, 1e-3)


@pytest.mark.filterwarnings("ignore:The best penalty")
@pytest.mark.parametrize(("load", "k"), [(load_breast_cancer, None), (load_wine, 3)])
def test_scores_equal_those_of_separate_fits(load, k):
    X, y = load(return_X_y=True)
    rng, grid = np.random.default_rng(0), np.array([1e-3, 1, 1e-2, 30])
    folds, weight = rng.permutation(len(y)) % 3, rng.uniform(0, 3, len(y))
    cv = lgx.cross_validate(X, y, grid, folds=folds, sample_weight=weight, n_classes=k)

    def refit(l2, weight):
        return lgx.fit(X, y, l2=l2, sample_weight=weight, n_classes=k)

    scores = np.zeros((3, 4))
    for fold, i in np.ndindex(3, 4):
        model, held = refit(grid[i], weight * (folds != fold)).model, folds == fold
        scores[fold, i] = reference.objective(model, X[held], y[held], sample_weight=weight[held])
    np.testing.assert_allclose(cv.scores, scores, rtol=1e-3)
    mean, best = scores.mean(0), scores.mean(0).argmin()
    assert_close(cv.best_lambda, grid[best], 1e-6)
    limit = mean[best] + scores[:, best].std(ddof=1) / 3**0.5
    assert_close(cv.lambda_1se, grid[mean <= limit].max(), 1e-6)
    assert_close(cv.fit.loss, refit(grid[best], weight).loss, 1e-5)


def test_folds_are_stratified_and_shuffled_by_the_key():
    def tally(model, X, y, sample_weight):
        return jnp.stack([y, X[:, 0]]) @ sample_weight @ jnp.array([1, 1e-3])

    def run(key):
        return lgx.cross_validate(X, y, 3, l1_ratio=1.0, key=key, score=tally).scores[:, 0]

    tallies = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2))
    assert np.ptp(np.round(tallies)) <= 1
    assert (np.round(tallies).sum(1) == y.sum()).all()
    assert (tallies[0] != tallies[1]).all()


def test_a_failed_fold_never_wins():
    labels = replaced(X[:, 0] > 0, 0, X[0, 0] <= 0)  # Separated once the first row is held out.
    run = jax.jit(lambda grid: lgx.cross_validate(X, labels, grid, folds=np.arange(200) % 4))
    cv = run(jnp.array([0.0, 10.0]))
    assert cv.status[0, 0] == lgx.Status.SEPARATED
    assert cv.best_lambda == cv.lambda_1se == 10
    assert "best_lambda=10," in repr(cv)
    cv = run(jnp.zeros(2))
    assert np.isnan(cv.best_lambda)
    assert not cv.fit.converged


@pytest.mark.slow
def test_cross_validation_over_sharded_rows():
    mesh = make_mesh((4,), ("i",))
    rows = jax.device_put((np.float32(X), np.float32(y)), jax.NamedSharding(mesh, jax.P("i")))
    run = jax.jit(lambda X, y: lgx.cross_validate(X, y, 4).scores)
    assert_close(run(*rows), run(X, y), 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(l2=1), "sets `l2` and `l1` itself"),
        (dict(lambdas=0.1), "1-d grid"),
        (dict(lambdas=[0.1, -1]), "`lambdas` is -1 at index 1"),
        (dict(l1_ratio=2), "between 0 and 1"),
        (dict(penalty_factor=[1, 2]), "`penalty_factor` must have shape"),
        (dict(folds=1), "at least 2"),
        (dict(folds=201), "more than the 200 rows"),
        (dict(folds=np.zeros(200)), "two different"),
        (dict(score="accuracy"), "must be a function"),
        (dict(offset=y, score=lambda model, X, y, weight: 0), "keyword argument `offset`"),
        (dict(lamdas=3), "lamdas"),
        (dict(key=0), "jax.random.key"),
        (dict(folds=["a", None] * 100), "missing at row 1"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lgx.cross_validate(X, y, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("l1", [None, thorough(0.01)])
def test_a_varied_norm_starts_at_zero_weights_beside_a_penalised_bias(l1):
    rare, options = y * (X[:, 1] > 0), dict(l2=0.01, l1=l1, penalize_bias=True)
    top = float(lgx.fit_path(X + 1, rare, 2, vary=lgx.GroupLasso(1.0), **options).lambdas[0])
    path = lgx.fit_path(X + 1, rare, [top, 0.995 * top], vary=lgx.GroupLasso(1.0), **options)
    assert path.fits.model.weights.any(1).tolist() == [False, True]


def test_of_equal_scores_the_strongest_penalty_is_chosen():
    cv = lgx.cross_validate(X, y, [1e-7, 1e-5, 1e-6], score="error")
    assert not np.ptp(cv.scores, axis=1).any() and cv.best_lambda == np.float32(1e-5)
    assert_close(cv.fit.loss, lgx.loss(cv.fit.model, X, y, l2=1e-5), 1e-6)
