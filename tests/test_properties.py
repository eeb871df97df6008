"""Seeded awkward tables of one shape, in every family of fit, compiled as users compile them."""

import functools
import itertools

import numpy as np
import pandas as pd
import pytest
import reference
import scipy.sparse
from scipy.special import expit
from support import assert_close, fit_quietly, synthetic, thorough

import logitax as lgx

OPTIMISED = True
ROWS, SEEDS = 120, range(25)
FORMS = {"dense": np.asarray, "sparse": scipy.sparse.csr_array}


@functools.cache
def table(seed, k):
    """Unscaled columns: normal, heavy-tailed, a rare dummy, a count and a year."""
    rng = np.random.default_rng(seed)
    X = np.c_[
        rng.normal(size=ROWS) * 10 ** rng.uniform(-3, 4),
        rng.lognormal(0, 2, ROWS),
        np.arange(ROWS) < rng.integers(2, 12),
        rng.poisson(3, ROWS),
        rng.integers(1950, 2025, ROWS),
    ].astype(np.float32)
    z = (X - X.mean(0)) / X.std(0) @ rng.normal(size=(5, k or 2)) * rng.choice([0.3, 1, 3])
    y = (z + rng.gumbel(size=z.shape)).argmax(1)
    y[-3:] = np.arange(3) % (k or 2)
    return (
        X,
        y,
        rng.integers(4, size=ROWS) + (np.arange(ROWS) >= ROWS - 3),
        10 ** rng.uniform(-5, -1),
    )


@pytest.mark.parametrize("form", ["dense", thorough("sparse")])
@pytest.mark.parametrize(("k", "lasso"), list(itertools.product([None, 3], [0, 1])))
def test_the_true_gap_is_at_most_the_optimality(k, lasso, form):
    unfinished = []
    for seed in SEEDS:
        X, y, weight, l2 = table(seed, k)
        objective = dict(l2=l2, l1=l2 if lasso else None, sample_weight=weight)
        fits = [
            fit_quietly(FORMS[form](X), y, **objective, n_classes=k, **limit)
            for limit in ({}, dict(tol=1e-3), dict(max_steps=4))
        ]
        best = reference.least_objective(fits[0].model, X, y, **objective)
        assert fits[0].converged and fits[0].optimality <= 5e-7, seed
        for fit in fits:
            gap = reference.objective(fit.model, X, y, **objective) / best - 1
            assert gap <= fit.optimality + 1e-9, seed  # What the gradient's rounding can hide.
            unfinished.append(1e-6 < float(fit.optimality) < 1)
    assert sum(unfinished) >= len(SEEDS) / 2


@pytest.mark.parametrize("form", ["dense", thorough("sparse")])
@pytest.mark.parametrize("k", [None, 3])
def test_separated_agrees_with_a_linear_programme(k, form):
    found, expected = [], []
    for seed in SEEDS:
        X, y, weight, _ = table(seed, k)
        found.append(
            lgx.Status(fit_quietly(FORMS[form](X), y, sample_weight=weight, n_classes=k).status)
        )
        separated = reference.is_separated(X[weight > 0], y[weight > 0])
        expected.append(lgx.Status.SEPARATED if separated else lgx.Status.CONVERGED)
    assert found == expected
    assert len(set(expected)) == 2


@pytest.mark.parametrize("k", [None, 3])
def test_row_order_repeats_and_the_names_of_classes_change_nothing(k):
    for seed in SEEDS:
        X, y, weight, l2 = table(seed, k)
        order = np.random.default_rng(seed).permutation(ROWS)
        repeats = np.repeat(np.arange(ROWS), weight)

        def probabilities(rows, labels, weight):
            model = lgx.fit(X[rows], labels[rows], l2=l2, sample_weight=weight, n_classes=k).model  # noqa: B023
            return np.asarray(lgx.predict_proba(model, X))  # noqa: B023

        plain, flipped = (probabilities(np.s_[:], each, weight) for each in (y, (k or 2) - 1 - y))
        assert_close(probabilities(order, y, weight[order]), plain, 2e-3)
        assert_close(probabilities(repeats, y, None), plain, 2e-3)
        assert_close(flipped[:, ::-1] if k else 1 - flipped, plain, 2e-3)


@pytest.mark.parametrize("l2", [1e-3, 1e-9])
def test_a_ridge_divides_the_weight_between_a_total_and_its_parts(l2):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        a, b = rng.integers(0, 500, (2, 600))
        y = rng.random(600) < expit((a - 250) / 100)
        # The least norm among equal logits is that of an orthonormal basis of the columns' span.
        X, basis = np.c_[a, b, a + b], np.linalg.qr([[1, 0], [0, 1], [1, 1]])[0]
        best = basis @ reference.optimum(X @ basis, y, l2).weights
        assert_close(lgx.fit(X, y, l2=l2).model.weights, best, 2e-3)


def test_a_year_and_its_square():
    for seed, first in itertools.product(range(8), [1995, 2015]):
        rng = np.random.default_rng(seed)
        year = rng.integers(first, 2025, 600)
        y = rng.random(600) < expit(1 - ((year - year.mean()) / year.std()) ** 2 / 4)
        result = lgx.fit(np.c_[year, year**2], y)
        assert reference.gap(result, np.c_[year, year**2], y) < 1e-6


def test_a_ridge_on_a_cube_that_its_lower_powers_nearly_explain():
    """Moving its weight onto them lowers the penalty, and raises the loss by twice as much."""
    for seed, ridge in itertools.product(range(8), [1e-7, 1e-8, 1e-9]):
        rng = np.random.default_rng(seed)
        year = rng.integers(1995, 2025, 600)
        y = rng.random(600) < expit(((year - year.mean()) / year.std()) ** 3 / 2)
        X = np.float32(np.c_[year, year**2, year**3])
        l2 = np.float32([0, 0, ridge]) * X.var(0)
        result = fit_quietly(X, y, l2=l2)
        assert reference.gap(result, X, y, l2=l2) < 1e-6 or not result.converged


def test_columns_too_alike_for_float32_are_never_converged_with_a_gap():
    for seed, apart in itertools.product(range(8), [1e-3, 1e-4, 1e-5, 2e-6]):
        X, y = synthetic(600, 3, seed=seed)
        X = np.float32(np.c_[X[:, 0], X[:, 0] + apart * X[:, 1], X[:, 2]])
        result = fit_quietly(X, y)
        assert result.converged or (result.status == lgx.Status.STALLED and apart < 1e-3)
        assert reference.gap(result, X, y) < (1e-6 if result.converged else 2 * result.optimality)


@pytest.mark.slow
def test_one_separated_level_among_hundreds():
    rng = np.random.default_rng(0)
    levels, y = [rng.integers(m, size=16_000) for m in (740, 50, 10)], rng.random(16_000) < 0.5
    X = scipy.sparse.hstack(
        [scipy.sparse.csr_array((np.ones(16_000), (np.arange(16_000), each))) for each in levels]
    )
    with pytest.warns(lgx.ConvergenceWarning, match="SEPARATED.*column 0"):
        lgx.fit(X, y & (levels[0] != 0))


def test_the_warning_names_the_columns_that_separate():
    X, y = synthetic()
    frame = pd.DataFrame(X, columns=list("abcde")).assign(rare=(np.arange(200) < 20) & (y == 1))
    with pytest.warns(lgx.ConvergenceWarning, match=r"column 'rare'\.$"):
        lgx.fit(frame, y)
