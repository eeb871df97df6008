"""The shift of all of a softmax's classes, which only a penalty decides, on large columns."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, fit_quietly, gap_to_float64, rare_amounts, synthetic, thorough

import logitax as lgx

pytestmark = pytest.mark.slow

Z, y = synthetic(300, 3, k=3)
SCALE = np.array([1, 5, 1e6])
X = np.float32(Z * SCALE + [0, 2010, 1.7e9])  # A year and a timestamp.
UNEVEN = np.arange(1.0, 10).reshape(3, 3) / 4
MEAN = np.cos(UNEVEN * 9) / SCALE


class Ridge(lgx.SmoothPenalty):
    strengths: jax.Array

    def value(self, weights):
        return (self.strengths * weights**2).sum() / 2


# Options that depend on a number, and at one their precision and mean for each weight.
CASES = dict(
    mean=(lambda s: dict(penalty=lgx.Quadratic(0.01, s * MEAN)), 1, MEAN),
    by_class=(lambda s: dict(l2=0.01 * UNEVEN**s), UNEVEN, 0),
    own=(lambda s: dict(penalty=Ridge(0.01 * UNEVEN**s)), UNEVEN, 0),
    prior=(lambda s: dict(penalty=lgx.Prior(s * np.array([1, 1, 1, 1e-4]))), 1, 0),
    bounds=(lambda s: dict(l2=0.01, penalty=lgx.Bounds(-0.2 * s, 0.2)), 1, 0),
    matrix=(lambda s: dict(penalty=lgx.Prior(0.01 * s * np.eye(4))), 1, 0),
    groups=(lambda s: dict(penalty=lgx.GroupLasso(0.01 * s)), 1, 0),
    loss=(lambda s: dict(l2=0.01 * UNEVEN**s, loss_fn=optax.softmax_cross_entropy), UNEVEN, 0),
)


@pytest.mark.parametrize(
    "case",
    ["mean", *map(thorough, ["own", "bounds", "by_class", "prior", "matrix", "groups", "loss"])],
)
def test_it_is_that_of_least_penalty_and_has_the_right_derivative(float64, case):
    options, precision, mean = CASES[case]

    @jax.jit
    def readout(t, X):
        weight = 1 + t[1] * np.cos(np.arange(200))
        fit = lgx.fit(X[:200], y[:200], n_classes=3, sample_weight=weight, **options(1 + t[0]))
        held_out = lgx.loss(fit.model, X[200:], y[200:])
        return jnp.append(fit.model.weights * SCALE[None].astype(X.dtype), held_out), fit

    derivative, fit = jax.jacrev(readout, has_aux=True)(np.zeros(2), X)
    assert fit.converged and fit.model.weights.dtype == np.float32
    pull = (precision * (np.float64(fit.model.weights) - mean) * SCALE).sum(0)
    assert np.abs(pull[-1]) < 1e-5

    up, down = (
        np.stack([readout(t, np.float64(X))[0] for t in h * np.eye(2)], 1) for h in (1e-3, -1e-3)
    )
    assert_close(derivative, (up - down) / 2e-3, 1e-3)


@pytest.mark.parametrize("bounds", [None, thorough(lgx.Bounds(-50.0))])
def test_the_pull_of_a_lasso_moves_it(float64, bounds):
    @jax.jit
    def weights(l1):
        l1 = l1 * np.ones(3 if bounds else (3, 3))
        return lgx.fit(np.float64(Z), y, n_classes=3, l2=0.1, l1=l1, penalty=bounds).model.weights

    expected = (weights(0.005 + 1e-6) - weights(0.005 - 1e-6)) / 2e-6
    assert np.abs(expected.sum(0)).max() > 1
    assert_close(jax.jacfwd(weights)(0.005), expected, 1e-5)


BY_CLASS, LINKS = np.float32([[1], [0.1], [2.3], [1.6]]) * np.ones(3, "f4"), np.eye(3) + 0.5


@pytest.mark.parametrize(
    ("l1", "l2", "links", "bounded"),
    [
        (BY_CLASS, 1.0, None, False),
        thorough(1.0, BY_CLASS, None, False),
        thorough(1.0, 1.0, None, True),
        thorough(1.0, 0.0, LINKS, False),
    ],
)
def test_no_other_has_a_lower_penalty_under_a_weak_lasso(l1, l2, links, bounded):
    table, labels = synthetic(300, 3, k=4)
    scale = np.float32([[1e2, 1e3, 1e4]])

    @jax.jit
    def weights(s):
        penalty = lgx.Bounds(-3.0, 3.0) if bounded else None
        penalty = penalty if links is None else lgx.Quadratic(s * np.float32(links))
        fit = lgx.fit(table * scale, labels, n_classes=4, l1=s * l1, l2=s * l2, penalty=penalty)
        return fit.model.weights * scale, fit

    def penalty(w):
        return (l1 * np.abs(w) + l2 * w * w / 2 + (0 if links is None else w @ links * w / 2)).sum()

    derivative, fit = jax.jacrev(weights, has_aux=True)(1e-6)
    found = np.float64(fit.model.weights)
    assert fit.converged
    for shift in np.r_[np.eye(3), -np.eye(3)] * 1e-3 / scale:
        assert penalty(found + shift) > penalty(found)
    assert not np.asarray(derivative)[found == 0].any()
    assert np.abs(derivative).max() * 1e-6 < 1e-4  # The shift does not depend on a common factor.


def test_its_variance_spoils_no_draw_and_no_error_of_a_bias(float64):
    def inferred(X):
        model = lgx.fit(X, y, n_classes=3, l2=1e-4).model
        draws = lgx.laplace_samples(jax.random.key(0), model, X, y, 4000, l2=1e-4)
        probabilities = jax.vmap(lgx.predict_proba, (0, None))(draws, X[0])
        return lgx.summary(model, X, y, l2=1e-4).standard_error[:, -1], probabilities.std(0)

    (errors, spread), exact = inferred(X), inferred(np.float64(X))
    assert_close(errors, exact[0], 1e-3)
    assert_close(spread / np.float32(exact[1]), np.ones(3), 0.1)


@pytest.mark.filterwarnings("ignore:The data are separated")
def test_a_class_without_rows_spoils_no_interval():
    def interval(k):
        model = fit_quietly(X, y, n_classes=k, l2=1e-4).model
        return lgx.predict_interval(model, lgx.summary(model, X, y, l2=1e-4), X[:5])

    found = interval(4)
    assert_close(found[:, :3], interval(3), 1e-3)
    assert np.isnan(found[:, 3]).all()


def test_the_evidence_under_a_matrix_prior_beside_a_timestamp():
    def evidence(precision):
        options = dict(penalty=lgx.Prior(precision))
        return lgx.log_evidence(lgx.fit(X, y == 0, **options).model, X, y == 0, **options)

    assert_close(evidence(0.01 * np.eye(4)), evidence(0.01), 1e-5)


@pytest.mark.thorough
def test_a_mean_pulls_it_against_a_group_lasso(float64):
    def shifts(pull, X):
        mean = pull * np.array([0, 0.72, 0.3])
        penalty = lgx.GroupLasso(0.01, [0, 1, 1]), lgx.Quadratic(0.01, mean)
        return lgx.fit(X, y, n_classes=3, penalty=penalty).model.weights.mean(0)[1:] * 1e6

    table = np.float32(Z * [1, 1e6, 1e6])
    found, exact = (
        jax.jvp(lambda s, X=X: shifts(s, X), (1.0,), (1.0,)) for X in (table, np.float64(table))
    )
    assert_close(found, exact, 1e-2)


def smoothness(strength):
    differences = np.diff(np.eye(16), axis=0)
    return lgx.Quadratic(strength * differences.T @ differences)


@pytest.mark.thorough
def test_a_prior_holds_a_class_without_rows_on_unscaled_columns():
    for seed in range(4):
        table, labels = synthetic(400, 16, k=3, seed=seed)
        table, prior = np.float32((table + 3) * np.logspace(-1, 3, 16)), lgx.Prior(1e-3)
        result = fit_quietly(table, labels, penalty=prior, n_classes=4)
        assert result.converged
        assert gap_to_float64(result, table, labels, penalty=prior) < 1e-6


@pytest.mark.slow
def test_a_singular_penalty_lets_no_drift_pass_for_separation():
    for seed in range(12):
        result = fit_quietly(*rare_amounts(seed), penalty=smoothness(0.01), n_classes=4)
        assert result.status != lgx.Status.SEPARATED


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 3])
def test_a_class_without_rows_is_not_dragged_along(absent):
    for seed in range(3):
        table, labels = rare_amounts(seed, k=3)
        labels += labels >= absent
        result = fit_quietly(table, labels, penalty=smoothness(0.01), n_classes=4)
        assert not result.model.weights[absent].any()


class Positive(lgx.ProximalPenalty):
    takes_step_per_weight = True

    def value(self, weights):
        return jnp.where((weights >= 0).all(), 0, jnp.inf)

    def prox(self, weights, step):
        return jnp.maximum(weights, 0)


class Ball(lgx.ProximalPenalty):
    def value(self, weights):
        return jnp.where(jnp.linalg.norm(weights) <= 0.30001, 0, jnp.inf)

    def prox(self, weights, step):
        return weights * jnp.minimum(1, 0.3 / jnp.linalg.norm(weights))


WEAK = dict(
    positive=dict(l2=1e-3, penalty=Positive()),
    ball=dict(l2=1e-4, penalty=Ball()),
    prior=dict(penalty=lgx.Prior(0.04)),
    by_class=dict(l2=np.outer([1, 1, 2, 2], np.full(16, 1e-4))),
    groups=dict(penalty=lgx.GroupLasso(1e-5)),
    bounds=dict(l2=1e-3, penalty=lgx.Bounds(0.0)),
    mean=dict(penalty=lgx.Quadratic(1e-2 * (np.eye(16) + 1), 1e-5)),
    loss=dict(l2=1e-4, loss_fn=optax.softmax_cross_entropy),
)


@pytest.mark.parametrize(
    "case",
    ["prior", "loss", *map(thorough, ["positive", "bounds", "ball", "by_class", "groups", "mean"])],
)
def test_a_long_one_spoils_no_derivative_in_float32(case):
    def held_out(weights, table, labels, **more):
        more |= dict(sample_weight=weights, n_classes=4, **WEAK[case])
        model = lgx.fit(table[:400], labels[:400], **more).model
        return lgx.loss(model, table[400:], labels[400:])

    for seed in range(4):
        table, labels = rare_amounts(seed, 700)
        gradient = np.float64(jax.grad(held_out)(np.ones(400, np.float32), table, labels))
        for way in np.random.default_rng(seed).normal(size=(2, 400)):
            with jax.enable_x64(True):
                up, down = (
                    float(held_out(1 + h * way, np.float64(table), labels, solver=lgx.Newton()))
                    for h in (1e-3, -1e-3)
                )
            assert abs(gradient @ way - (up - down) / 2e-3) < 0.02 * np.linalg.norm(gradient)


@pytest.mark.thorough
def test_a_bound_moves_it_in_the_columns_that_a_penalty_links(float64):
    def weights(upper):
        linked = lgx.Quadratic(0.05 * (np.eye(3) + 1))
        bounds = lgx.Bounds(upper=jnp.array([upper, np.inf, np.inf]))
        return lgx.fit(Z, y, n_classes=3, penalty=(linked, bounds)).model.weights

    found, derivative = jax.jvp(weights, (0.01,), (1.0,))
    assert found[:, 0].max() == 0.01
    assert_close(derivative, (weights(0.0101) - weights(0.0099)) / 2e-4, 1e-5)


STEPS = np.diff(np.eye(12, dtype="f4"), axis=0)
STRENGTHS = 1.1 + np.cos(np.arange(48)).reshape(4, 12)
KINKS = dict(
    bounds=lambda t: dict(l2=1e-5, penalty=lgx.Bounds(-3e-3, 6e-4 * t)),
    linked=lambda t: dict(
        l2=1e-5, penalty=(lgx.Bounds(-3e-3, 6e-4 * t), lgx.Quadratic(1e-3 * STEPS.T @ STEPS))
    ),
    by_class=lambda t: dict(l1=1e-6 * STRENGTHS.astype(t.dtype) ** t),
)


@pytest.mark.parametrize("case", ["linked", *map(thorough, ["bounds", "by_class"])])
def test_it_leaves_and_meets_kinks_that_the_solver_could_not_judge(float64, case):
    @jax.jit
    def weights(t, table, labels):
        def of(t):
            return 1e3 * lgx.fit(table, labels, n_classes=4, **KINKS[case](t)).model.weights

        return jax.jvp(of, (t,), (jnp.ones_like(t),))

    for seed in range(30):
        table, labels = synthetic(400, 12, k=4, seed=seed)
        table = np.float32(table * 1e3)
        found, derivative = np.float64(weights(np.float32(1), table, labels))
        up, down = (weights(np.float64(1 + h), np.float64(table), labels)[0] for h in (1e-6, -1e-6))
        assert np.abs(found - up).max() < 3e-3
        assert np.abs(derivative - (up - down) / 2e-6).max() < 3e-3
