"""Each fast form of a problem gives the plain answer, and suits the device that it runs on."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
import support
from jax.experimental.sparse import BCOO
from support import assert_close, fit_quietly, replaced, synthetic

import logitax as lgx


def test_wide_data_are_solved_in_one_step():
    X, y = synthetic(30, 400)
    weight, offset = np.arange(30) % 3, np.linspace(-1, 1, 30)
    for options in {}, dict(use_bias=False), dict(penalize_bias=True):
        options |= dict(l2=0.1, sample_weight=weight, offset=offset)
        result = lgx.fit(replaced(X + 3, 0, np.nan), y, **options)
        assert result.converged and result.steps <= 3
        assert_close(result.model.weights, reference.optimum(X + 3, y, **options).weights, 1e-3)


@pytest.mark.slow
def test_a_wide_table_under_a_weak_ridge_needs_no_newton_step():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X, y = rng.normal(3, 10, (60, 5_000)), np.arange(60) % 3 == 0
        result = lgx.fit(X, y, l2=1e-3)
        assert result.converged and result.steps == 1


@pytest.mark.slow
def test_wide_data_that_the_rows_span_cannot_resolve():
    X, y = synthetic(30, 400)
    unscaled = X * 10 ** np.linspace(-3, 5, 400)
    assert reference.gap(lgx.fit(unscaled, y, l2=0.1), unscaled, y, l2=0.1) < 1e-6
    assert fit_quietly(X, y).status == lgx.Status.SEPARATED
    assert fit_quietly(X, y, l2=0.1, max_steps=0).steps == 0


@pytest.mark.slow
def test_few_shot_episodes_and_their_gradient():
    X, y = np.random.default_rng(0).normal(size=(3, 12, 64)), np.arange(12) % 3

    def total(X):
        fits = jax.vmap(lambda X: lgx.fit(X, y, l2=0.01, n_classes=3))(X)
        return (fits.model.weights**2).sum(), fits

    def peer(X):
        return np.array([support.peer(0.01, 12).fit(each, y).coef_ for each in X])

    gradient, fits = jax.jit(jax.grad(total, has_aux=True))(X)
    assert fits.converged.all() and (fits.steps == 1).all()
    assert_close(fits.model.weights, peer(X), 1e-3)
    step = 1e-3 * np.asarray(gradient, float)
    change = ((peer(X + step) ** 2).sum() - (peer(X - step) ** 2).sum()) / 2
    assert_close((gradient * step).sum(), change, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("rare", [1, 1e-8])
def test_a_softmax_starts_at_the_class_shares_however_rare(rare):
    X, y = synthetic(k=3)
    options = dict(sample_weight=np.where(y == 1, 1, rare), l2=1e-3 * rare)
    start = fit_quietly(X, y, n_classes=3, max_steps=0, **options)
    assert_close(start.loss, reference.objective(start.model, X, y, **options), 2e-6)
    assert lgx.fit(X, y, n_classes=3, **options).converged


@pytest.mark.slow
def test_the_largest_single_block_keeps_its_digits_on_sorted_labels():
    X, y = synthetic(8192, 70)
    X, y = np.float32(X[np.argsort(y)] + 1), np.sort(y)
    for l2 in 1e-3, 1e9:
        result = lgx.fit(X, y, l2=l2)
        assert reference.gap(result, X, y, l2=l2) < 1e-7
        assert_close(result.loss, reference.objective(result.model, X, y, l2=l2), 1e-6)


@pytest.mark.slow
def test_tall_data_with_a_dummy_that_the_sample_misses():
    X, y = synthetic(70_001, 4)
    rare = replaced(np.zeros(len(y)), [1, 2, 3, 5], 1)
    X, y = np.c_[X * [1, 1e4, 1, 1e-3] + 50, rare], replaced(y, [1, 2, 3, 5], [0, 1, 1, 1])
    X = np.float32(X)
    result = lgx.fit(X, y)
    assert result.converged and reference.gap(result, X, y) < 1e-6
    assert_close(result.model.weights[-1], reference.optimum(X, y).weights[-1], 1e-2)
    assert fit_quietly(X, replaced(y, 1, 1)).status == lgx.Status.SEPARATED


@pytest.mark.slow
def test_a_sample_proves_only_what_holds_for_all_rows():
    X, y = synthetic(132_001, 5)
    X, rng, unsampled = np.float32(X), np.random.default_rng(0), np.arange(len(y)) % 16 > 0
    rare = replaced(X, np.s_[:, 0], rng.random(len(y)) < 2e-3)
    outliers = replaced(X, np.s_[[1, 2, 3], 0], [1e3, -1e4, 1e5])
    louder = X * np.where(unsampled[:, None], 1, np.float32([300, 1, 1, 1, 1]))
    separated_sample = np.where(unsampled, y, X[:, 0] > 0).astype(y.dtype)
    for rows, labels in (X, y), (rare, y), (outliers, y), (louder, y), (X, separated_sample):
        result = lgx.fit(rows, labels)
        assert result.converged and reference.gap(result, rows, labels) < result.optimality + 1e-10
        best = reference.optimum(rows, labels).weights
        np.testing.assert_allclose(result.model.weights, best, rtol=5e-4, atol=5e-5)
    hidden = replaced(X, np.s_[:, 0], unsampled * y * (rng.random(len(y)) < 0.01))
    assert fit_quietly(hidden, y).status == lgx.Status.SEPARATED
    lanes = jax.jit(jax.vmap(lgx.fit, (0, None)))(np.stack([X, hidden]), y)
    assert lanes.status.tolist() == [lgx.Status.CONVERGED, lgx.Status.SEPARATED]
    assert reference.gap(lanes[0], X, y) < 1e-7


@pytest.mark.slow
def test_a_large_stack_in_chunks_of_lanes():
    X, y = synthetic(1201 * 200)
    X, y = replaced(X.reshape(1201, 200, 5), (700, 0, 0), np.nan), y.reshape(1201, 200)

    def total(l2):
        fits = jax.vmap(lambda X, y: lgx.fit(X, y, l2=l2))(X, y)
        return jnp.nansum(fits.loss), fits

    slope, fits = jax.grad(total, has_aux=True)(0.01)
    assert np.flatnonzero(~fits.converged).tolist() == [700]
    for lane in 0, 400, 401, 801, 1200:
        assert reference.gap(fits[lane], X[lane], y[lane], l2=0.01) < 1e-6
    assert_close(slope, np.nansum(fits.model.weights**2) / 2, 1e-3)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
def test_half_precision_is_fitted_as_its_float32_values(dtype):
    X, y = synthetic(9001, 70)
    X = np.asarray(jnp.asarray(X, dtype))
    result = lgx.fit(X, y, l2=1e-3)
    assert result.model.weights.dtype == np.float32
    assert reference.gap(result, X, y, l2=1e-3) < 1e-6


def planned(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_bfloat16_is_not_copied():
    X, y = jax.ShapeDtypeStruct((10**6, 768), jnp.bfloat16), jax.ShapeDtypeStruct((10**6,), "f4")
    assert planned(lambda X, y: lgx.fit(X, y, l2=0.01), X, y) < 400e6


def test_sparse_products_hold_no_array_of_entries_by_classes():
    parts = jax.ShapeDtypeStruct((10**7,), "f4"), jax.ShapeDtypeStruct((10**7, 2), "i4")
    model = lgx.SoftmaxRegression.zeros(50_000, 100)
    assert planned(lambda m, *X: lgx.logits(m, BCOO(X, shape=(10**5, 50_000))), model, *parts) < 4e8

    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((3001, 400), density=0.1, rng=rng)
    model = lgx.SoftmaxRegression(rng.normal(size=(101, 400)), None)
    assert_close(lgx.logits(model, X), X @ np.asarray(model.weights).T, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_export_for_an_accelerator_keeps_nothing_that_suits_only_a_cpu(float64, platform):
    def exported(function, *shapes, dtype):
        arguments = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        return jax.export.export(jax.jit(function), platforms=[platform])(*arguments).mlir_module()

    tall = exported(lgx.fit, (500_000, 100), (500_000,), dtype="f8")
    blocks = set(map(int, re.findall(r"dynamic_slice.*-> tensor<(\d+)x100xf64>", tall)))
    of_hessian, *others = sorted(blocks)  # Each lane has its own Hessian, so that block is small.
    assert 1_000 < of_hessian < 2_000 and min(others) > 20_000
    assert not re.search(r"bitcast_convert.*f64", tall)
    many = exported(jax.vmap(lgx.fit), (5000, 200, 10), (5000, 200), dtype="f4")
    assert "tensor<11x11xf32>" not in "".join(re.findall(r".*(?:custom_call|cholesky).*", many))
    assert not re.search(r"dynamic_slice.*x200x10xf32", many)
    assert all("HIGHEST" in line for line in re.findall(r"stablehlo.dot_general.*", tall + many))
