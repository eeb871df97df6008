"""Columns whose few enormous entries, such as a code for a missing answer, hide the other rows."""

import jax
import numpy as np
import pytest
import reference
import scipy.sparse
from scipy.special import expit
from support import (
    assert_close,
    fit_quietly,
    gap_to_float64,
    gap_to_newton,
    heavy_tails,
    replaced,
    thorough,
)

import logitax as lgx

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("code", [99_999, 999_999])
def test_a_level_that_is_pure_but_for_a_coded_row_is_no_separation(code):
    """A weight of one over the code would save that row, and costs the other levels as little."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z, answer, level = rng.normal(size=300), rng.integers(1, 6, 300), rng.integers(4, size=300)
        labels = (rng.random(300) < expit(z)) & (level > 0)
        answer[:4], level[:4], labels[:4] = code, range(4), True
        table = np.float32(np.c_[z, answer, np.eye(4)[level][:, 1:]])
        assert fit_quietly(table, labels).status != lgx.Status.SEPARATED


def test_newtons_method_comes_up_to_the_wall_that_outliers_make():
    """The other rows want a weight below zero, which the rows with a code do not allow."""
    for seed in range(70, 100):
        rng = np.random.default_rng(seed)
        z, code = rng.normal(size=(300, 3)), rng.integers(1, 6, 300)
        labels = rng.random(300) < expit(z[:, 0] - 0.05 * code)
        code[:3], labels[:3] = 999_999, True
        table = np.float32(np.c_[z, code, code * z[:, 1]])
        assert gap_to_float64(lgx.fit(table, labels), table, labels) < 1e-6


def test_the_square_of_a_code_does_not_damp_newtons_step():
    """Its rows have faded, so the other rows alone decide that weight."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        z, code = rng.normal(size=600), rng.integers(1, 6, 600)
        labels = rng.random(600) < expit(3 * z + code**2 - 9)
        code[:30], labels[:30] = 999_999, True
        table = np.float32(np.c_[z, code, code**2])
        best = reference.optimum(table[30:], labels[30:])
        assert_close(fit_quietly(table, labels).model.weights, best.weights, 1e-3)


@pytest.mark.parametrize("k", [None, 2])
def test_the_powers_of_a_code_are_not_collinear_on_the_other_rows(k):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        z, is_coded = rng.normal(size=900), rng.random(900) < 0.015
        code = np.where(is_coded, 9999.0, rng.integers(1, 6, 900))
        labels = rng.random(900) < expit(z + ~is_coded * (code - 3) ** 2 / 4)
        table = np.c_[z, code, code**2, code**3].astype(np.float32)
        result = fit_quietly(table, labels, n_classes=k)
        ours = reference.objective(result.model, table, labels)
        assert not result.converged or ours / reference.optimum(table, labels).loss - 1 < 1e-6


@pytest.mark.thorough
def test_balancing_the_classes_rounds_the_logits_of_coded_rows():
    """Three classes share those rows, and their weights times the code must cancel."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z, code = rng.normal(size=(300, 2)), rng.integers(1, 6, 300)
        labels = np.argmax(rng.gumbel(size=(300, 4)) + np.outer(3 - code, [3, 0, 0, 0]), 1)
        code[:12], labels[:12] = 999_999, 1 + np.arange(12) % 3
        table = np.c_[code, z].astype(np.float32)
        result = fit_quietly(table, labels, n_classes=4, solver=lgx.Newton())
        with jax.enable_x64(True):
            best = fit_quietly(table.astype(float), labels, n_classes=4).model
        ours, least = (reference.objective(each, table, labels) for each in (result.model, best))
        assert ours / least - 1 < result.optimality


def test_a_code_for_missing_values_beside_every_level_of_a_factor():
    """The code makes the centred bias huge, and the levels leave a direction to drift along."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        z, code = rng.normal(size=(600, 3)), rng.integers(1, 6, 600)
        labels = rng.random(600) < expit(z[:, 0] + 0.3 * (code - 3))
        code[:12], labels[:12] = 999_999, True
        table = np.float32(np.c_[z, code, np.eye(4)[rng.integers(4, size=600)]])
        options = dict(sample_weight=10 ** rng.uniform(-2.5, 2.5, 600))
        assert gap_to_float64(lgx.fit(table, labels, **options), table, labels, **options) < 1e-6


def widened(table):
    """Past the size at which a Hessian is formed."""
    return np.pad(table, ((0, 0), (0, 800)))


FORMS = dict(dense=np.asarray, sparse=scipy.sparse.csr_array, wide=widened)


@pytest.mark.parametrize(
    "form, l1",
    [
        ("dense", 1e-5),
        ("sparse", None),
        ("wide", None),
        *(thorough(form, 1e-5) for form in ("sparse", "wide")),
        thorough("dense", None),
    ],
)
@pytest.mark.parametrize("kind", ["powers", "same code"])
def test_columns_that_are_collinear_only_on_coded_rows(kind, form, l1):
    """Float32 cannot hold the optimum, whose weights cancel on those rows. It must say so."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        z, answers = rng.normal(size=900), rng.integers(1, 6, (900, 3))
        effect = (answers[:, 0] - 3) ** 2 / 2 + answers[:, 1] - answers[:, 2] - 1
        is_coded = np.arange(900) < [6, 45, 400][seed % 3]
        labels = np.where(is_coded, np.arange(900) % 2, rng.random(900) < expit(z + effect))
        if kind == "powers":
            columns = replaced(answers[:, :1], is_coded, 99_999) ** [1, 2, 3]
        else:
            columns = replaced(answers, is_coded, 99_999_999)
        table = np.float32(np.c_[z, columns])
        result = fit_quietly(FORMS[form](table), labels, l2=1e-5, l1=l1)
        found = reference.Fit(result.model.weights[:4], result.model.bias)
        # The same span, in columns of which only the last is not zero on the coded rows.
        shares = table[:, 1:] / np.float64(table[0, 1:])
        apart = np.c_[z, np.diff(shares), shares[:, -1]]
        best = reference.optimum(apart / apart.std(0), labels).loss + 2e-4  # Over its penalty.
        assert reference.objective(found, table, labels, 1e-5, l1) / best - 1 <= result.optimality


@pytest.mark.parametrize("form", ["dense", thorough("sparse"), thorough("wide")])
def test_codes_in_different_rows_are_no_obstacle(form):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        table = np.float32(rng.normal(size=(900, 4)))
        labels = rng.random(900) < expit(table.sum(1))
        table[:12, 0] = table[12:24, 1] = 1e8
        assert lgx.fit(FORMS[form](table), labels, l2=1e-5, l1=1e-5).converged


def test_a_sparse_column_with_an_outlier_is_standardized():
    rng = np.random.default_rng(0)
    table = np.float32(replaced(rng.normal(size=(900, 4)), (3, 0), 1e12))
    labels = rng.random(900) < expit(table[:, 1:].sum(1))
    model = lgx.fit(scipy.sparse.csr_array(table), labels, l2=0.01, standardize=True).model
    spread = np.float64(table).std(0)
    best = reference.optimum(table / spread, labels, 0.01)
    assert_close(model.weights * spread, best.weights, 1e-3)


@pytest.mark.parametrize("form", ["dense", thorough("sparse")])
def test_a_lasso_on_kernel_values_that_span_many_decades(form):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        points = rng.normal(size=(900, 3))
        table = np.float32(np.exp(-30 * ((points[:, None] - points[:16]) ** 2).sum(-1)))
        labels = rng.random(900) < expit(5 * table @ rng.normal(size=16))
        result = lgx.fit(FORMS[form](table), labels, l1=1e-4)
        assert result.converged
        assert max(reference.kkt_violation(result.model, table, labels, 1e-4)) < 1e-6


@pytest.mark.parametrize("form", ["dense", thorough("sparse")])
def test_a_standardized_fit_is_not_proven_where_an_outliers_square_overflows(form):
    """Gridded data mark their missing values with numbers such as these."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(900, 4))
    labels = rng.random(900) < expit(z.sum(1))
    for code in 1e18, 1e20, 9.96921e36:
        table = np.float32(replaced(z, (3, 0), code))
        result = fit_quietly(FORMS[form](table), labels, l2=0.01, standardize=True)
        spread = np.float64(table).std(0)
        ours = reference.objective(result.model, table, labels, 0.01 * spread**2)
        assert ours / reference.optimum(table / spread, labels, 0.01).loss - 1 <= result.optimality


@pytest.mark.parametrize("seed", [0, thorough(1)])
def test_a_softmax_on_many_heavy_tailed_columns_converges(seed):
    table, labels = heavy_tails(seed)
    result = lgx.fit(table, labels, l2=1e-6, n_classes=10)
    assert abs(gap_to_newton(result, table, labels, 1e-6)) <= 1e-6
