"""L1 fits with many more columns than rows, which go through working sets."""

import functools

import jax
import numpy as np
import pytest
import reference
import scipy.sparse
from jax.experimental.sparse import BCOO
from support import assert_close, make_mesh, replaced, synthetic, thorough

import logitax as lgx

N, D = 60, 400


def assert_optimal(fit, X, y, l1, l2=0.0, **options):
    assert fit.converged
    assert max(reference.kkt_violation(fit.model, X, y, l1, l2, **options)) < 2e-3 * np.max(l1)
    assert_close(fit.loss, reference.objective(fit.model, X, y, l2, l1, **options), 1e-5)


@pytest.mark.slow
def test_lanes_that_fit_a_working_set_overflow_it_or_have_no_optimum():
    (X, y), rng = synthetic(N, D), np.random.default_rng(1)
    X[:, -1] = y * (rng.random(N) < 0.3)  # Separates some rows, if it is left unpenalised.
    plain = dict(l1=np.full(D, 0.03), l2=0.0, weight=np.ones(N), start=np.zeros(D))
    cases = {
        "lasso": {},
        "no weight survives": dict(l1=np.full(D, 5.0)),
        "weighted": dict(weight=rng.poisson(1.0, N) * 1.0),
        "unpenalised columns": dict(l1=replaced(plain["l1"], [7, 300], 0)),
        "too many nonzeros": dict(l1=np.full(D, 1e-3), l2=0.5),
        "dense start": dict(start=rng.standard_normal(D)),
        "separated": dict(l1=replaced(plain["l1"], -1, 0)),
        "invalid": dict(l1=replaced(plain["l1"], 3, np.nan)),
    }
    cases = {name: plain | case for name, case in cases.items()}

    def fit(l1, l2, weight, start):
        init = lgx.LogisticRegression(start, 0.0)
        return lgx.fit(X, y, l1=l1, l2=l2, sample_weight=weight, init=init, history=True)

    stacked = jax.tree.map(lambda *lanes: np.stack(lanes), *cases.values())
    fits = dict(zip(cases, jax.device_get(jax.jit(jax.vmap(fit))(**stacked)), strict=True))
    assert fits.pop("separated").status == lgx.Status.SEPARATED
    assert fits.pop("invalid").status == lgx.Status.INVALID_INPUT
    assert np.count_nonzero(fits["too many nonzeros"].model.weights) > D / 2
    for name, result in fits.items():
        case = cases[name]
        assert_optimal(result, X, y, case["l1"], case["l2"], sample_weight=case["weight"])
        assert_close(result.history[result.steps], result.loss, 1e-6)


@pytest.mark.slow
def test_a_softmax_path_in_float64(float64):
    X, y = synthetic(N, D, k=3)
    path = jax.device_get(lgx.fit_path(X, y, 12, l1_ratio=0.9, n_classes=3))
    assert not path.fits[0].model.weights.any() and path.fits[1].model.weights.any()
    for strength, result in zip(path.lambdas, path.fits, strict=True):
        assert_optimal(result, X, y, 0.9 * strength, 0.1 * strength)


@pytest.mark.parametrize("way", ["shard_map", "sharded arrays"])
@pytest.mark.slow
def test_sharded_rows_and_the_derivative_in_l1(way):
    X, y = synthetic(N, D)
    mesh = make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))

    def fit(X, y, **options):
        return jax.jvp(lambda l1: lgx.fit(X, y, l1=l1, **options), (0.03,), (1.0,))

    if way == "shard_map":
        local = functools.partial(fit, axis_name="i")
        fit = jax.shard_map(local, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    result, slope = jax.jit(fit)(*jax.device_put((X, y), jax.NamedSharding(mesh, jax.P("i"))))
    assert_optimal(result, X, y, 0.03)
    assert_close(slope.loss, np.abs(result.model.weights).sum(), 1e-3)  # The envelope theorem.


@pytest.mark.parametrize("k", [None, thorough(3)])
@pytest.mark.slow
def test_a_sparse_path_that_outgrows_its_working_set(k):
    X, y = bag_of_words(k)
    weight, strengths = np.random.default_rng(1).poisson(2.0, len(y)), np.geomspace(0.03, 1e-3, 6)
    path = lgx.fit_path(X, y, strengths, l1_ratio=0.5, n_classes=k, sample_weight=weight)
    kept = (np.asarray(path.fits.model.weights) != 0).reshape(6, -1, 3000).any(1).sum(1)
    assert 0 < kept[0] < 100 and kept[-1] > 1000  # The set holds 1,000 columns.
    for strength, result in zip(strengths, jax.device_get(path.fits), strict=True):
        assert_optimal(result, X.toarray(), y, strength / 2, strength / 2, sample_weight=weight)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_sweep_of_sparse_working_sets_on_sharded_rows():
    (X, y), strengths = bag_of_words(), np.array([0.03, 0.015, 0.003])
    mesh = make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def sweep(X, y):
        X = BCOO.fromdense(X, nse=150_000)
        return jax.vmap(lambda l1: lgx.fit(X, y, l1=l1, use_bias=False, axis_name="i"))(strengths)

    for l1, result in zip(strengths, jax.device_get(jax.jit(sweep)(X.toarray(), y)), strict=True):
        model = lgx.LogisticRegression(result.model.weights, 0.0)
        assert result.converged and model.weights.any()
        assert reference.kkt_violation(model, X, y, l1)[0] < 2e-3 * l1


def bag_of_words(k=None):
    rng = np.random.default_rng(0)
    rows, columns = np.repeat(np.arange(2000), 120), rng.zipf(1.1, 240_000) % 3000  # Duplicates.
    X = scipy.sparse.coo_array((rng.exponential(size=240_000), (rows, columns)), (2000, 3000))
    return X, rng.integers(k or 2, size=2000)
