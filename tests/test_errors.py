"""Standard errors, intervals and draws on seeded awkward problems, against float64."""

import itertools
import warnings

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from scipy.special import expit, logit, logsumexp, softmax
from scipy.stats import norm, qmc
from sklearn.datasets import load_iris
from support import fit_quietly, slow_but, synthetic, thorough

import logitax as lgx

OPTIMISED = True
ROWS = 600


def draw(seed, k):
    """Seven columns, labels, weights, clusters and a ridge."""
    rng = np.random.default_rng(seed)
    year, level = (
        rng.integers(rng.choice([1950, 1995, 2010]), 2021, ROWS),
        rng.integers(3, size=ROWS),
    )
    parts = rng.poisson(10 ** rng.uniform(0, 3, 2), (ROWS, 2))
    blocks = [
        np.c_[year, year**2],
        202301 + rng.integers(12, size=(ROWS, 1)),
        np.eye(3)[level],
        np.c_[parts, parts.sum(1)],
        rng.normal(size=(ROWS, 2)) * 10 ** rng.uniform(-4, 5, 2),
        rng.lognormal(0, 1, (ROWS, 1)),
    ]
    X = np.float32(np.hstack([blocks[i] for i in rng.permutation(6)])[:, :7])
    z = (X - X.mean(0)) / X.std(0) @ rng.normal(size=(7, k or 2)) / 4
    y = (z + rng.gumbel(size=z.shape)).argmax(1)
    weight = [np.ones(ROWS), rng.poisson(2, ROWS), 1000 * rng.lognormal(0, 0.7, ROWS)][seed % 3]
    clusters = rng.integers(rng.choice([3, 10, 100]), size=ROWS)
    return X, y, np.float32(weight), clusters, rng.choice([0, 0, 1e-3])


class Truth:
    """The optimum in an orthonormal basis of the standardised columns, and roots of covariances."""

    def __init__(self, X, y, weight, l2, k):
        X, self.k, self.weight = X.astype(float), k, weight.astype(float)
        to_raw = np.diag(np.r_[1 / X.std(0), 1])
        to_raw[-1, :-1] = -X.mean(0) / X.std(0)
        A, ridge = np.c_[X, np.ones(len(X))] @ to_raw, np.r_[l2 / X.var(0), 0] * self.weight.sum()
        _, sizes, axes = np.linalg.svd(np.r_[A, np.diag(ridge**0.5)], full_matrices=False)
        kept = sizes > 1e-9 * sizes[0]
        self.is_well_determined = sizes[kept].min() > 3e-4 * len(X) ** 0.5
        self.is_identified = np.abs(to_raw @ axes[~kept].T).sum(1) < 1e-7 * np.abs(to_raw).sum(1)
        basis = axes[kept].T / sizes[kept]
        self.A, self.to_raw = A @ basis, to_raw @ basis
        # Logits for each class, from coordinates that leave out their shift.
        self.classes = scipy.linalg.null_space(np.ones((1, k))) if k else np.array([[0.0], [1]])
        prior = np.kron(np.eye(self.classes.shape[1]), basis.T * ridge @ basis)

        theta = np.zeros(len(prior))
        for _ in range(30):
            self.z = self.logits(theta[None])[..., 0]
            p = softmax(self.z, 1)
            residual = (p - np.eye(p.shape[1])[y]) @ self.classes
            self.scores = (residual[:, :, None] * self.A[:, None]).reshape(len(X), -1)
            rows = p[:, :, None] * (np.eye(p.shape[1]) - p[:, None])
            rows = self.classes.T @ rows @ self.classes * self.weight[:, None, None]
            hessian = np.einsum("nab,np,nq->apbq", rows, self.A, self.A, optimize=True)
            self.inverse = np.linalg.inv(hessian.reshape(prior.shape) + prior)
            theta -= self.inverse @ (self.weight @ self.scores + prior @ theta)

    def logits(self, vectors):
        vectors = vectors.reshape(len(vectors), self.classes.shape[1], -1)
        return np.einsum("ca,qap,np->ncq", self.classes, vectors, self.A, optimize=True)

    def root(self, kind="model", weights_are=None, clusters=None):
        if kind == "model":
            return np.linalg.cholesky(self.inverse).T
        factor = (
            self.weight if clusters is not None or weights_are == "sampling" else self.weight**0.5
        )
        scores = factor[:, None] * self.scores
        if clusters is not None:
            scores = np.eye(clusters.max() + 1)[clusters].T @ scores
        return np.linalg.qr(scores @ self.inverse, mode="r")

    def errors(self, root):
        """Of each class against the first."""
        vectors = root.reshape(len(root), self.classes.shape[1], -1) @ self.to_raw.T
        return np.linalg.norm((self.classes[1:] - self.classes[0]) @ vectors, axis=0).squeeze()

    def intervals(self, root, rows):
        """In log odds."""
        z, spread = self.z[rows], self.logits(root)[rows]
        if not self.k:
            return z[:, 1:] + np.linalg.norm(spread[:, 1], axis=1)[:, None] * norm.ppf(
                [0.025, 0.975]
            )
        return np.array([quantiles(*row) for row in zip(z, spread, strict=True)])


def quantiles(z, spread):
    """Of each class's log odds, when the logits are `z` plus `spread` times standard noise."""
    root = np.linalg.qr(spread.T, mode="r").T
    z = z[:, None] + root @ norm.ppf(qmc.Sobol(root.shape[1], seed=0).random(2**16)).T
    odds = [z[c] - logsumexp(np.delete(z, c, 0), 0) for c in range(len(z))]
    return np.quantile(odds, [0.025, 0.975], axis=1).T


def misses(found, expected):
    """Each end's error as a share of its interval's width, where float32 can hold that end."""
    error = np.abs(logit(np.asarray(found, float)) - expected) / np.diff(expected)
    return np.where((expected < 8) & (expected > -60), error, 0 * found)


METHODS = {
    "model": dict(weights_are="frequencies"),
    "robust": dict(weights_are="frequencies", kind="robust"),
    "survey": dict(weights_are="sampling", kind="robust"),
    "clustered": dict(weights_are="sampling", kind="robust", clusters=True),
}
CASES = list(itertools.product([None, 3], METHODS))


@pytest.mark.parametrize("case", slow_but(CASES, (None, "clustered"), (3, "model")), ids=str)
def test_errors_and_intervals_are_right_or_nan_and_not_nan_needlessly(case, seeds=range(24)):
    k, rows, checked = case[0], np.s_[: 3 if case[0] else ROWS], 0
    for seed in seeds:
        X, y, weight, clusters, l2 = draw(seed, k)
        method = METHODS[case[1]] | (dict(clusters=clusters) if case[1] == "clustered" else {})
        objective = dict(l2=l2, sample_weight=weight)
        result = fit_quietly(X, y, n_classes=k, **objective)
        if not result.converged:
            continue
        table = lgx.summary(result.model, X, y, reference=0 if k else None, **objective, **method)
        truth = Truth(X, y, weight, l2, k)
        z = X @ np.float64(result.model.weights).T + np.float64(result.model.bias)
        truth.z = z if k else np.c_[0 * z, z]  # An interval lies around the model's own prediction.
        root, errors = truth.root(**method), np.asarray(table.standard_error)
        off = np.abs(errors / truth.errors(root) - 1)
        missed = misses(
            lgx.predict_interval(result.model, table, X[rows]), truth.intervals(root, rows)
        )
        assert not (off > 0.01).any() and not (missed > 0.01).any(), seed
        assert np.isnan(errors[..., ~truth.is_identified]).all(), seed
        if truth.is_well_determined:
            # A few clusters' scores can all but cancel by chance.
            is_clear = truth.errors(root) > 0.02 * truth.errors(
                truth.root(**method | dict(clusters=None))
            )
            assert not np.isnan(errors[is_clear & truth.is_identified]).any(), seed
            assert np.isnan(missed).mean() <= 0.005 * (case[1] == "clustered"), seed
            checked += 1
    assert checked >= len(seeds) / 2


def years():
    rng = np.random.default_rng(0)
    year = rng.integers(1950, 2021, ROWS)
    return np.c_[year, year**2], (rng.random(ROWS) < expit((year - 1985) / 40)) * 1


@pytest.mark.slow
def test_a_matrix_gives_the_right_interval_or_none():
    X, y = years()
    model, truth = lgx.fit(X, y).model, Truth(X, y, np.ones(ROWS), 0, None)
    matrix, expected = lgx.covariance(model, X, y), truth.intervals(truth.root(), np.s_[:])
    assert not (misses(jax.jit(lgx.predict_interval)(model, matrix, X), expected) > 0.01).any()
    with pytest.raises(ValueError, match=r"lost in the rounding.*`summary`"):
        lgx.predict_interval(model, matrix, X)
    sparse = lgx.predict_interval(model, lgx.summary(model, X, y), scipy.sparse.csr_array(X))
    assert misses(sparse, expected).max() < 0.01


@pytest.mark.slow
def test_leave_one_out_with_a_year_and_its_square():
    X, y = years()
    z = lgx.loo_logits(lgx.fit(X, y).model, X, y)
    for row in X[:, 0].argmin(), X[:, 0].argmax():
        refit = Truth(X, y, 1.0 * (np.arange(ROWS) != row), 0, None)
        assert abs(z[row] - refit.z[row, 1]) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("k", [3, thorough(8)])
def test_the_intervals_of_unlikely_classes_are_their_quantiles(k):
    X, y = load_iris(return_X_y=True) if k == 3 else synthetic(120, 5, k)
    model, truth = lgx.fit(X, y, l2=1e-3, n_classes=k).model, Truth(X, y, 1 + 0 * y, 1e-3, k)
    table, rows = lgx.summary(model, X, y, l2=1e-3), np.s_[::12]
    expected = truth.intervals(truth.root(), rows)
    assert misses(lgx.predict_interval(model, table, X[rows]), expected).max() < 0.01

    def upper(level):
        return lgx.predict_interval(model, table, X[60], level=level)[0, 1]

    np.testing.assert_allclose(jax.grad(upper)(0.9), (upper(0.905) - upper(0.895)) / 0.01, 0.02)


@pytest.mark.slow
def test_a_row_outside_what_the_data_span_has_no_interval():
    X, y = synthetic(ROWS, 2)
    X = np.c_[X, np.eye(4)[np.arange(ROWS) % 3]]  # The last level has no rows.
    model = lgx.fit(X, y).model
    rows = np.array([[1, 2, 0, 1, 0, 0], [1, 2, 0, 0, 0, 1], [1, 2, 1, 1, 0, 0]])
    ends = lgx.predict_interval(model, lgx.summary(model, X, y), rows)
    assert np.isnan(ends).tolist() == [[False] * 2, [True] * 2, [True] * 2]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("n", [200, 400_000])
def test_clusters_that_are_also_the_columns_give_no_error(n):
    group, y = np.arange(n) % 4, np.arange(n) < n * np.linspace(0.2, 0.7, 4)[np.arange(n) % 4]
    X = np.eye(4)[group][:, 1:]
    table = lgx.summary(lgx.fit(X, y).model, X, y, kind="robust", clusters=group)
    assert np.isnan(table.standard_error).all()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("d", [4, 600])
def test_draws_are_nan_just_where_the_table_is(d):
    X, y = synthetic(4000, d)
    X = np.c_[X, np.zeros(4000), X[:, 0], X[:, 1] > 2]
    y = np.where(X[:, -1], 1, np.random.default_rng(0).random(4000) < 0.5)
    model = fit_quietly(X, y).model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lgx.ConvergenceWarning)
        spread = np.std(lgx.laplace_samples(jax.random.key(0), model, X, y, 400).weights, 0)
        errors = lgx.summary(model, X, y).standard_error[:-1]
    assert np.flatnonzero(np.isnan(spread)).tolist() == [0, d, d + 1, d + 2]
    np.testing.assert_allclose(spread, errors, rtol=0.2)
