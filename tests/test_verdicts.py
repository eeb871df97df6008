"""Objectives on which a local view misleads, and sizes that must fit in memory or be refused."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import scipy.sparse
from scipy.special import expit
from sklearn.model_selection import LeaveOneOut
from support import (
    assert_close,
    clusters,
    fit_quietly,
    gap_to_float64,
    gap_to_newton,
    replaced,
    synthetic,
    thorough,
)

import logitax as lgx
from logitax._input import read_folds

X, y = synthetic()


class RoundedLasso(lgx.SmoothPenalty):
    width: float

    def value(self, weights):
        return 0.05 * jnp.hypot(self.width, weights).sum()


def test_a_penalty_whose_curvature_fades_is_not_trusted_from_nearby():
    best = lgx.fit(X, y, l1=0.05).loss
    for width in 1e-7, 1e-9, 1e-11:
        result = fit_quietly(X, y, penalty=RoundedLasso(width))
        assert result.loss / best - 1 <= result.optimality + 1e-6


@pytest.mark.parametrize("empty_columns", [0, thorough(260)])
@pytest.mark.slow
@pytest.mark.thorough
def test_a_rounded_lasso_on_a_softmax_with_near_twins(empty_columns):
    """One class is held very stiffly where its weight is near zero, and the others are not."""
    converged = 0
    for seed, width in itertools.product(range(10), (1e-5, 1e-6, 1e-8)):
        both, labels = synthetic(250, 4, k=3, seed=seed)
        twins = np.float32(np.c_[both[:, :3], both[:, 0] + 0.01 * both[:, 3]])
        twins = np.pad(twins, ((0, 0), (0, empty_columns)))  # Too many for a Hessian.
        best = lgx.fit(twins, labels, n_classes=3, l1=0.05).model
        swapped = np.r_[3, 1, 2, 0, 4 : twins.shape[1]]
        start = lgx.SoftmaxRegression(best.weights[:, swapped], best.bias)
        result = fit_quietly(twins, labels, n_classes=3, penalty=RoundedLasso(width), init=start)
        values = [
            reference.objective(each, twins, labels)
            + 0.05 * np.hypot(width, np.float64(each.weights)).sum()
            for each in (result.model, best)
        ]
        assert values[0] / values[1] - 1 <= result.optimality
        converged += bool(result.converged)
    assert converged >= 24


@pytest.mark.slow
def test_a_wall_whose_slope_overflows_at_the_end_of_a_step():
    class Wall(lgx.SmoothPenalty):
        def value(self, weights):
            return jnp.exp(1000 * (jnp.stack([weights, -weights]) - 0.3)).sum() / 1000

    result = lgx.fit(X, y, penalty=Wall(), solver=lgx.Newton())
    assert result.converged and result.steps < 30
    assert_close(
        result.model.weights, lgx.fit(X, y, penalty=lgx.Bounds(-0.3, 0.3)).model.weights, 2e-2
    )


def test_a_lasso_started_on_the_worse_of_two_near_twins_moves_to_the_better():
    for seed in range(20):
        both, labels = synthetic(300, 2, seed=seed)
        twins = np.float32(np.c_[both[:, 0], both[:, 0] + 0.01 * both[:, 1]])
        best = lgx.fit(twins, labels, l1=0.1).model
        start = lgx.LogisticRegression(best.weights[::-1], best.bias)
        found = lgx.fit(twins, labels, l1=0.1, init=start).model
        values = [reference.objective(each, twins, labels, l1=0.1) for each in (found, best)]
        assert values[0] <= values[1] * (1 + 1e-6)


@pytest.mark.slow
def test_a_wide_lasso_started_off_along_a_flat_direction_comes_back():
    """The slope along two near twins hides behind that of a slight error in the other weights."""
    for seed in range(10):
        rng, wide = np.random.default_rng(seed), np.zeros((60, 800), np.float32)
        wide[:, :8] = 1e4 * rng.normal(size=(60, 8))
        wide[:, 1] = wide[:, 0] + 1e-3 * wide[:, 1]
        labels = rng.random(60) < 0.5
        best = lgx.fit(wide, labels, l1=1e-3).model
        move = np.pad(np.r_[5e-4, -5e-4, 3e-8 * rng.normal(size=6)], (0, 792))
        start = lgx.LogisticRegression(best.weights + np.float32(move), best.bias)
        found = lgx.fit(wide, labels, l1=1e-3, init=start, tol=5e-7).model
        values = [reference.objective(each, wide, labels, l1=1e-3) for each in (found, best)]
        assert values[0] == pytest.approx(values[1], rel=1e-6)


@pytest.mark.slow
def test_a_saddle_is_not_converged():
    def loss_fn(z, y):
        return 1 + y * (1 + jnp.cos(z)) + (1 - y) * z * z

    for angle in np.linspace(0, 3, 25):
        turn = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
        result = fit_quietly(turn, [1, 0], loss_fn=loss_fn, use_bias=False)
        assert not result.converged or result.loss < 1.001


@pytest.mark.slow
@pytest.mark.parametrize("kinked", [dict(l1=0.0), thorough(dict(penalty=lgx.Bounds(-1e4, 1e4)))])
def test_nor_is_a_saddle_between_correlated_columns(kinked):
    def loss_fn(z, y):
        return 1 + y * (1 + jnp.cos(z)) + (1 - y) * z * z

    for difference in 1e-1, 1e-2, 3e-3, 1e-3:
        rows = [[difference, -difference], [1, 1]]
        result = fit_quietly(rows, [1, 0], loss_fn=loss_fn, use_bias=False, **kinked)
        assert not result.converged or result.loss < 1.001


@pytest.mark.slow
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("k", [None, 3])
def test_the_cost_of_a_coarse_bias_is_measured_not_guessed(k, form):
    """Beside a year and its square the bias is about 300,000, and its floats 1/32 apart."""
    converged, zeros = 0, np.zeros((k, 2) if k else 2)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        year = rng.integers(1995, 2025, 600)
        t, years = year - 2010.0, np.c_[year, year**2]
        z = np.c_[0 * t, 3 - t * t / 16, t / 2 - 2][:, : k or 2]
        labels = (z + rng.gumbel(size=z.shape)).argmax(1)
        result = fit_quietly(form(years), labels, n_classes=k)
        start = reference.Fit(zeros, zeros[..., 0])
        best = reference.least_objective(start, np.c_[t, t * t], labels, 0, None, np.ones(600))
        gap = reference.objective(result.model, years, labels) / best - 1
        assert gap <= result.optimality <= max(2 * gap, 5e-7)
        converged += bool(result.converged)
    assert converged >= 6


@pytest.mark.slow
def test_a_sparse_year_and_its_square_beside_an_empty_row():
    rng = np.random.default_rng(1)
    year = rng.integers(2010, 2025, 600)
    labels = rng.random(600) < expit(1 - ((year - 2017) / 5) ** 2)
    years = np.c_[year, year**2] * (np.arange(600) > 0)[:, None]
    result = lgx.fit(scipy.sparse.csr_array(years), labels, sample_weight=np.arange(600) > 0)
    assert reference.gap(result, years[1:], labels[1:]) < 1e-6


@pytest.mark.slow
def test_nearly_collinear_columns_take_no_steps_that_are_only_rounding():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(500, 4))
        y = rng.random(500) < expit(X[:, 0])
        X = np.c_[X, X.sum(1) + 5e-4 * rng.normal(size=500)].astype(np.float32)
        result = lgx.fit(X, y, solver=lgx.Newton())
        assert result.converged and result.steps <= 7 and reference.gap(result, X, y) < 1e-6


@pytest.mark.slow
def test_a_ridge_divides_a_weight_evenly_between_huge_twins():
    """Once scaled, their penalty is 1e-14 of the dummy's, whose rounding could swamp it."""
    for seed in range(30):
        rng = np.random.default_rng(seed)
        a, dummy = rng.normal(size=600), rng.random(600) < 0.3
        table = np.c_[dummy, 1e7 * a, 1e7 * a, a + rng.normal(size=600)].astype(np.float32)
        result = lgx.fit(table, rng.random(600) < expit(a + dummy), l2=1e-4)
        assert_close(result.model.weights[1] / result.model.weights[2], 1, 1e-2)


def parts_and_total(size, seed, n_classes):
    rng = np.random.default_rng(seed)
    first, second = (np.round(each * rng.lognormal(0, 0.5, 600)) for each in (size, size / 3))
    small = rng.poisson(5, 600)
    chance = expit(np.log(first / size) + 0.3 * (np.log1p(small) - 2))
    labels = rng.binomial((n_classes or 2) - 1, chance)
    return np.c_[first, second, small, first + second + small], labels


def needless_penalty(model, l2):
    """No logit changes along the dependence of `parts_and_total`."""
    return l2 / 8 * np.sum((np.float64(model.weights) @ [1, 1, 1, -1]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [None, 3])
def test_a_ridge_sees_the_smallest_part_of_a_total(n_classes):
    for seed, l2 in itertools.product(range(15), [0.1, 1e-3]):
        result = lgx.fit(*parts_and_total(1e4, seed, n_classes), l2=l2, n_classes=n_classes)
        assert needless_penalty(result.model, l2) < 1e-8
        for size in 2e5, 4e5, 8e5:  # The optimum's weights cancel from too many logits to prove.
            result = fit_quietly(
                *parts_and_total(size, seed, n_classes), l2=l2, n_classes=n_classes
            )
            assert needless_penalty(result.model, l2) <= (result.optimality + 1e-7) * result.loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "l2"), [(30, 1e-5), thorough(26, 1e-7), thorough(38, 1e-5), thorough(40, 1e-7)]
)
def test_a_class_that_lies_apart_does_not_hide_the_others_gap(seed, l2):
    """On these tables its curvature fades to nothing on the way, and would magnify any slope."""
    table, labels = clusters(seed)
    result = fit_quietly(table, labels, l2=l2, n_classes=8)
    assert gap_to_newton(result, table, labels, l2) <= min(result.optimality + 1e-7, 1e-4)


def cancelling_twins(n, seed):
    """The signal is the difference of the first two columns. The third is twice the first."""
    rng = np.random.default_rng(seed)
    a, b = np.round(1e3 * rng.normal(size=(2, n)))
    return np.float32(np.c_[a, a + np.round(b / 500), 2 * a]), rng.random(n) < expit(b / 500)


@pytest.mark.slow
@pytest.mark.parametrize("strength", [2e-5, 5e-6])
@pytest.mark.parametrize("kind", ["l1", "prox"])
def test_a_weak_lasso_chooses_between_twins_whose_large_weights_cancel(kind, strength):
    """The larger twin does the same at half the penalty."""
    options = dict(l1=strength) if kind == "l1" else dict(penalty=lgx.GroupLasso(strength))
    for seed in range(20):
        weights = np.abs(lgx.fit(*cancelling_twins(300, seed), **options).model.weights)
        assert weights[0] < 0.02 * weights[2]


@pytest.mark.slow
def test_a_weak_ridge_divides_weights_along_two_dependences_of_unlike_scale():
    """At the optimum, a total's weight is the sum of its parts' weights."""
    for seed in range(40):
        rng = np.random.default_rng(seed)
        parts, z = rng.poisson([30, 300], (600, 2)), rng.normal(size=600)
        labels = rng.random(600) < expit(z + (parts[:, 0] - 30) / 10)
        shares = rng.multinomial(64, rng.dirichlet(np.ones(3), 600)) / 64
        table = np.float32(np.c_[parts, parts.sum(1), shares, z])
        first, second, total = lgx.fit(table, labels, l2=1e-6).model.weights[:3]
        assert abs(first + second - total) < 0.01 * abs(first)


@pytest.mark.slow
def test_a_softmax_is_separated_by_one_of_a_full_set_of_dummies():
    for seed in range(70, 100):
        rng = np.random.default_rng(seed)
        level, z = rng.integers(3, size=90), rng.standard_t(2, size=(90, 3))
        labels = (3 * np.c_[z, np.zeros(90)] + rng.gumbel(size=(90, 4))).argmax(1)
        labels[level == 0] = 0
        labels[:4], level[:4] = range(4), 1
        fit = fit_quietly(np.float32(np.c_[z, np.eye(3)[level]]), labels, n_classes=4)
        assert fit.status == lgx.Status.SEPARATED


@pytest.mark.slow
def test_a_thin_overlap_between_nearly_collinear_columns_is_no_separation():
    """Two rows of each class lie just across the boundary, in an order that no line can undo."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(200, 2))
        along, across = np.abs(z[:4, 0]) * [1, 1, -1, -1], np.array([1e-4, -1e-4] * 2)
        z[:4] = np.c_[along + across, -along]
        labels = replaced(z.sum(1) > 0, np.s_[:4], across < 0)
        table = np.float32(np.c_[z[:, 0], z[:, 0] + z[:, 1] / 100])
        assert fit_quietly(table, labels).status != lgx.Status.SEPARATED


@pytest.mark.slow
def test_a_weak_ridge_divides_such_weights_without_a_hessian():
    for seed in range(5):
        table, labels = cancelling_twins(2000, seed)
        model = lgx.fit(np.pad(table, ((0, 0), (0, 800))), labels, l2=1e-5).model
        found = lgx.LogisticRegression(model.weights[:3], model.bias)
        best = reference.optimum(table, labels, l2=1e-5).loss
        assert reference.objective(found, table, labels, l2=1e-5) <= best * (1 + 1e-6)


def classes_by_age(seed):
    rng = np.random.default_rng(seed)
    age, rare = rng.integers(18, 90, 300), rng.random(300) < 0.05
    logits = np.c_[age / 10, 6 + 0 * age, 8 * (age > 80), 10 * rare]
    labels = (logits + rng.gumbel(size=(300, 4))).argmax(1)
    return np.float32(np.c_[rare, age, age**2, age**3, age**4]), labels


@pytest.mark.slow
def test_a_softmax_with_a_group_lasso_on_powers_of_an_age():
    """Weights of thousands cancel. Rounding them leaves about one fit in twelve unproven."""
    options, proven = dict(l2=1e-3, penalty=lgx.GroupLasso(1e-3, [0, 1, 1, 2, 2])), 0
    for seed in range(40):
        table, labels = classes_by_age(seed)
        fit = fit_quietly(table, labels, n_classes=4, **options)
        promised = 1e-6 if fit.converged else min(float(fit.optimality), 1e-5)
        assert gap_to_float64(fit, table, labels, **options) < promised
        proven += bool(fit.converged)
    assert proven >= 30


@pytest.mark.slow
def test_a_face_search_in_float64_does_not_chase_rounding(float64):
    options = dict(n_classes=4, l2=1e-3, penalty=lgx.GroupLasso(1e-3, [0, 1, 1, 2, 2]))
    for seed in range(40):
        table, labels = classes_by_age(seed)
        assert lgx.fit(np.float64(table), labels, max_steps=25, **options).converged


@pytest.mark.slow
def test_rows_whose_logits_round_coarsely_prove_nothing():
    """Rows of several classes hold a code for a missing value, so huge logits must all but tie."""
    for seed in range(40):
        rng = np.random.default_rng(seed)
        table = np.float32(rng.normal(size=(300, 4)))
        labels = (3 * table + rng.gumbel(size=(300, 4))).argmax(1)
        table[:5, 0] = 999_999
        fit = fit_quietly(table, labels, n_classes=4, l2=1e-3)
        assert not fit.converged or gap_to_float64(fit, table, labels, l2=1e-3) < 1e-6


@pytest.mark.slow
def test_firths_method_on_a_rare_variant():
    """With one binary column it adds a half to each cell of the table."""
    for seed, carriers in enumerate([3, 5, 8]):
        carrier = np.arange(30_000) < carriers
        ill = (np.random.default_rng(seed).random(30_000) < 0.01) & ~carrier
        others = (ill.sum() + 0.5) / ((~ill & ~carrier).sum() + 0.5)
        weight = lgx.fit(carrier[:, None], ill, firth=True).model.weights
        assert_close(weight, [np.log(0.5 / (carriers + 0.5) / others)][0], 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("d", [5, thorough(800)], ids=["matrix", "matrix_free"])
def test_the_true_gap_is_at_most_the_optimality_with_a_penalty_and_a_start(d):
    """Each penalty is a ridge or a lasso under another name, so the reference knows its optimum."""
    for seed in range(4):
        table, labels = synthetic(400, d, seed=seed)
        table = np.float32(table * np.geomspace(0.1, 10, d))
        start = lgx.LogisticRegression(np.random.default_rng(seed).normal(size=d) / d, 1.0)
        for penalty, same in (
            (lgx.Quadratic(0.03), dict(l2=0.03)),
            (lgx.GroupLasso(0.03), dict(l1=0.03)),
        ):
            fits = [
                fit_quietly(table, labels, penalty=penalty, init=start, **limit)
                for limit in ({}, dict(tol=1e-3), dict(max_steps=4))
            ]
            same = dict(l2=0.0, sample_weight=np.ones(400)) | same
            best = reference.least_objective(fits[0].model, table, labels, **same)
            assert fits[0].converged
            for fit in fits:
                gap = reference.objective(fit.model, table, labels, **same) / best - 1
                assert gap <= fit.optimality + 1e-8


def test_sizes_that_no_machine_holds_are_refused():
    for options in dict(n_classes=10**9), dict(max_steps=10**10, history=True):
        with pytest.raises(ValueError, match="the limit is"):
            lgx.fit(X, y, **options)
    with pytest.raises(ValueError, match="the limit is"):
        lgx.fit_path(X, y, 1000, max_steps=10**7, history=True)
    with pytest.raises(ValueError, match="the limit is"):
        lgx.fit_path(X, y, 10**10)


def test_leave_one_out_splits_take_room_in_proportion_to_the_rows():
    folds = read_folds(LeaveOneOut(), None, 2000, np.zeros(2000))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(folds)) < 40 * 2000
    np.testing.assert_array_equal(
        folds.shares(7, 2000), [np.arange(2000) != 7, np.arange(2000) == 7]
    )


@pytest.mark.slow
def test_many_classes_need_no_matrix_of_them():
    def fit(X, y):
        return lgx.fit(X, y, l2=0.1, n_classes=10_000)

    assert jax.jit(fit).lower(X, y).compile().memory_analysis().temp_size_in_bytes < 2e8


@pytest.mark.slow
def test_a_growing_table_compiles_a_few_times(compilations):
    table, labels = synthetic(40_000, 20)
    compiled = 0
    for n in range(20_000, 40_000, 500):
        compilations.clear()
        assert lgx.predict(lgx.fit(table[:n], labels[:n], l2=0.01).model, table[:n]).shape == (n,)
        compiled += bool(compilations)
    assert compiled <= 5


@pytest.mark.slow
def test_a_softmax_with_a_prior_is_proven_on_unscaled_columns():
    """The prior alone holds the shift of all classes, which is then a very long basis vector."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        z = rng.normal(size=(300, 4))
        labels = (z[:, :3] + rng.gumbel(size=(300, 3))).argmax(1)
        assert lgx.fit(
            z * [1, 1e2, 1e4, 1e6], labels, n_classes=3, penalty=lgx.Prior(1.0)
        ).converged


@pytest.mark.slow
def test_a_summary_sees_a_shift_of_all_classes_that_the_ridge_would_remove():
    table, labels = X[:, :3], np.arange(len(X)) % 3
    model = lgx.fit(table, labels, n_classes=3, l2=0.1).model
    shifted = lgx.SoftmaxRegression(model.weights + 0.01, model.bias)
    assert lgx.summary(model, table, labels, l2=0.1).at_optimum
    with pytest.warns(lgx.ConvergenceWarning, match="not at a finite optimum"):
        assert not lgx.summary(shifted, table, labels, l2=0.1).at_optimum
