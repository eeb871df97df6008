"""Built-in penalties and users' own, against float64 optima on unscaled tables."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
import scipy.optimize
import scipy.sparse
from scipy.special import expit, log_softmax
from sklearn.datasets import load_wine
from support import (
    assert_close,
    fit_quietly,
    make_mesh,
    slow_but,
    synthetic,
    thorough,
    working_women,
)

import logitax as lgx

OPTIMISED = True


class PseudoHuber(lgx.SmoothPenalty):
    strength: float

    def value(self, weights):
        return self.strength * jnp.sqrt(0.01 + weights**2).sum()


class PositiveLasso(lgx.ProximalPenalty):
    strength: float

    def value(self, weights):
        return jnp.where((weights >= 0).all(), self.strength * weights.sum(), jnp.inf)

    def prox(self, weights, step):
        return jnp.maximum(weights - step * self.strength, 0)


class Norm(lgx.ProximalPenalty):
    strength: float

    def value(self, weights):
        return self.strength * jnp.linalg.norm(weights)

    def prox(self, weights, step):
        return weights * jnp.maximum(1 - step * self.strength / jnp.linalg.norm(weights), 0)


GROUPS = np.arange(12) // 3
CHAIN = np.diff(np.eye(12), axis=0).T @ np.diff(np.eye(12), axis=0) + np.eye(12) / 100
MAKE = {
    "quadratic": lambda s: lgx.Quadratic(s * CHAIN.astype(np.float32), s / 10),
    "bounds": lambda s: lgx.Bounds(-s, 2 * s),
    "group_lasso": lambda s: lgx.GroupLasso(s, GROUPS),
    "smooth": PseudoHuber,
    "proximal": PositiveLasso,
    "norm": Norm,
}


def table(k):
    if k is None:
        return working_women()
    X, y = load_wine(return_X_y=True)
    return X[:, 1:].astype(np.float32), y


def norms(groups, strengths):
    def penalty(w):
        size = np.sqrt(np.bincount(groups, (w * w).sum(0)))
        return strengths @ size, w * (strengths / np.maximum(size, 1e-300))[groups]

    return penalty


def truth(name, s, found):
    """The arguments of `reference.minimise`. Groups that were dropped are held at zero."""
    kept = np.where(np.bincount(GROUPS, np.atleast_2d(found != 0).any(0))[GROUPS], np.inf, 0)
    return {
        "quadratic": dict(
            penalty=lambda w: (
                s / 2 * ((w - s / 10) @ CHAIN * (w - s / 10)).sum(),
                s * (w - s / 10) @ CHAIN,
            )
        ),
        "bounds": dict(penalty=lambda w: (0, 0), lower=-s, upper=2 * s),
        "group_lasso": dict(penalty=norms(GROUPS, np.full(4, s * 3**0.5)), lower=-kept, upper=kept),
        "smooth": dict(
            penalty=lambda w: (s * np.sqrt(0.01 + w * w).sum(), s * w / np.sqrt(0.01 + w * w))
        ),
        "proximal": dict(penalty=lambda w: (s * w.sum(), s), lower=0),
        "norm": dict(penalty=norms(0 * GROUPS, np.array([s]))),
    }[name]


CASES = [(name, None) for name in MAKE] + [
    (name, 3) for name in ("quadratic", "group_lasso", "proximal")
]


@pytest.mark.parametrize("case", slow_but(CASES, ("bounds", None)), ids=str)
def test_it_reaches_the_optimum_on_unscaled_columns(case):
    (name, k), (X, y) = case, table(case[1])
    for s in 2.0**-4, 2.0**-9:
        result = lgx.fit(X, y, penalty=MAKE[name](s), n_classes=k)
        w = np.asarray(result.model.weights, float)
        stated = truth(name, s, w)
        best = reference.minimise(X, y, k=k, **stated)
        value = reference.objective(result.model, X, y) + stated["penalty"](np.atleast_2d(w))[0]
        assert result.converged and abs(value / best.loss - 1) < 1e-6
        # The reference cannot resolve a shift of all classes, so that is checked apart.
        shift, its_shift = (w.mean(0), best.weights.mean(0)) if k else (0, 0)
        assert_close((w - shift) * X.std(0), (best.weights - its_shift) * X.std(0), 5e-3)
        if k and name != "proximal":
            assert (abs(shift - (name == "quadratic") * s / 10) * X.std(0) < 5e-3).all()
        assert_close(lgx.loss(result.model, X, y, penalty=MAKE[name](s)), value, 1e-5)
        assert (w >= stated.get("lower", -np.inf)).all() and (
            w <= stated.get("upper", np.inf)
        ).all()
        if name in ("bounds", "proximal"):
            assert (
                (w == stated["lower"]) == np.isclose(best.weights, stated["lower"], 1e-12, 0)
            ).all()
        if name == "group_lasso":  # A dropped group's gradient is within its threshold.
            p = np.asarray(lgx.predict_proba(result.model, X), float)
            slope = np.atleast_2d((p - (np.eye(k)[y] if k else y)).T @ (X - X.mean(0))) / len(y)
            assert (np.bincount(GROUPS, (slope**2).sum(0)) <= 3 * s * s * 1.1)[
                stated["upper"][::3] == 0
            ].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [("quadratic", 3), ("bounds", None), ("group_lasso", None), ("proximal", None)], ids=str
)
def test_derivatives_match_finite_differences_of_the_reference(case):
    (name, k), (X, y), s = case, table(case[1]), 2.0**-5
    readout = X.std(0) * np.cos(np.arange(12 * (k or 1), dtype="f4")).reshape(-1, 12)

    def outputs(s):
        result = lgx.fit(X, y, penalty=MAKE[name](s), n_classes=k)
        return jnp.stack(
            [(jnp.atleast_2d(result.model.weights) * readout).sum(), result.loss]
        ), result

    slopes, result = jax.jacrev(outputs, has_aux=True)(s)
    lower, upper = (
        reference.minimise(X, y, k=k, **truth(name, s * step, np.asarray(result.model.weights)))
        for step in (0.998, 1.002)
    )
    expected = ((upper.weights - lower.weights) * readout).sum(), upper.loss - lower.loss
    np.testing.assert_allclose(slopes, np.array(expected) / (0.004 * s), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.thorough
def test_second_derivatives_through_a_group_lasso_with_l1(float64):
    X, y = synthetic()

    def readout(s):
        return lgx.fit(X, y, l1=0.01, penalty=lgx.GroupLasso(s, list("aabbc"))).model.weights[0]

    both = jax.jit(lambda s: jax.jvp(jax.value_and_grad(readout), (s,), (1.0,)))
    (_, (slope, curvature)), (lower, _), (upper, _) = map(both, (0.03, 0.0299, 0.0301))
    np.testing.assert_allclose([slope, curvature], np.subtract(upper, lower) / 2e-4, rtol=1e-3)


X, y = synthetic()


@pytest.mark.slow
def test_bounds_and_separation():
    labels = X[:, 0] > X[:, 1]
    limits = np.array([[-3, 3], [-np.inf, 3], [0, np.inf], [-np.inf, np.inf], [1, -1], [np.nan, 1]])
    fits = jax.vmap(lambda b: lgx.fit(X[:, :2], labels, penalty=lgx.Bounds(*b)))(limits)
    assert [lgx.Status(each).name[:3] for each in fits.status] == ["CON"] * 3 + [
        "SEP",
        "INV",
        "INV",
    ]
    assert fits.model.weights[0].max() == 3


@pytest.mark.slow
def test_the_grid_of_a_group_lasso_starts_where_every_group_is_zero():
    X, y = working_women()
    path = lgx.fit_path(X, y, 12, vary=lgx.GroupLasso(2.0, GROUPS), l2=1e-3, standardize=True)
    slope = (y - y.mean()) @ (X / X.std(0)).astype(float) / len(y)
    assert_close(path.lambdas[0], np.sqrt(np.bincount(GROUPS, slope**2) / 3).max() / 2, 1e-3)
    kept = (np.asarray(path.fits.model.weights) != 0).reshape(12, 4, 3)
    assert not kept[0].any() and kept[1].any() and kept[-1].all()
    assert (kept.all(2) == kept.any(2)).all()


@pytest.mark.slow
def test_sparse_rows_devices_and_gradient_descent_agree():
    Z, penalty = np.float32(X * (np.abs(X) > 0.5)), (lgx.Bounds(-0.3), lgx.Quadratic(0.1, 0.2))
    best = reference.minimise(
        Z, y, lambda w: (((w - 0.2) ** 2).sum() / 20, (w - 0.2) / 10), lower=-0.3
    )
    mesh = make_mesh((2, 2), ("rows", "grid"))

    @jax.jit
    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P("rows"), jax.P("rows"), jax.P("grid")), out_specs=jax.P("grid")
    )
    def by_hand(Z, y, mean):
        own = lgx.Bounds(-0.3), lgx.Quadratic(0.1, mean[0])
        return lgx.fit(Z, y, penalty=own, axis_name="rows").model.weights[None]

    specs = [jax.NamedSharding(mesh, jax.P(name)) for name in ("rows", "rows", "grid")]
    for weights in (
        np.asarray(by_hand(*jax.device_put([Z, y, np.array([0.2, 0.5])], specs)))[0],
        lgx.fit(scipy.sparse.csr_array(Z), y, penalty=penalty).model.weights,
        lgx.fit(Z, y, penalty=penalty, solver=lgx.GradientDescent(1.0)).model.weights,
    ):
        assert_close(weights, best.weights, 3e-3)


@pytest.mark.slow
def test_a_precision_that_is_not_semi_definite_is_invalid():
    with pytest.raises(ValueError, match="In Quadratic, `precision` must be finite and positive"):
        lgx.fit(X, y, penalty=lgx.Quadratic(1e-4 * (np.eye(5) - 0.3)))
    assert lgx.fit(X, y, penalty=lgx.Quadratic(np.eye(5) - 0.2)).converged
    assert fit_quietly(X, X.sum(1) > 0, penalty=lgx.Quadratic(np.eye(5) - 0.2)).status != 0


class Forgetful(PositiveLasso):
    def prox(self, weights, step):
        return jnp.maximum(weights - step, 0)


class Unsummed(PseudoHuber):
    def value(self, weights):
        return weights**2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(penalty=Unsummed(1.0)), r"`Unsummed.value` must return shape \(\)"),
        (dict(penalty=Forgetful(0.1)), "In Forgetful, `prox` must be the proximal map of `value`"),
        (dict(penalty=lgx.Bounds(1, 0)), "`lower` must be at most `upper`"),
        (dict(penalty=lgx.Bounds(np.zeros(4))), r"`lower` must have shape \(\) or \(5,\)"),
        (dict(penalty=lgx.GroupLasso(1, [0, 1])), "2 labels for 5 features"),
        (dict(penalty=(lgx.Bounds(), Norm(1.0))), "not both Bounds and Norm"),
        (dict(penalty=Norm(1.0), l1=0.1), "`l1` cannot be combined with Norm"),
        (dict(penalty="l2"), "use `l2` or `l1`"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lgx.loss(lgx.LogisticRegression.zeros(5), X, y, **options)


def test_a_constraint_is_infinite_outside_but_for_rounding():
    def loss(weight):
        model = lgx.LogisticRegression([weight, 0, 0, 0, 0], 0)
        return lgx.loss(model, X, y, penalty=lgx.Bounds(upper=1))

    assert loss(1 + 2**-23) < np.inf == loss(1.001)


def test_what_cannot_take_a_kink_says_so():
    with pytest.raises(ValueError, match="LBFGS solver cannot handle Bounds"):
        lgx.fit(X, y, penalty=lgx.Bounds(0), solver=lgx.LBFGS())
    with pytest.raises(ValueError, match="not defined for a fit with Bounds"):
        lgx.covariance(lgx.LogisticRegression.zeros(5), X, y, penalty=lgx.Bounds(0))
    with pytest.raises(ValueError, match="`vary` cannot be combined with `l1_ratio`"):
        lgx.fit_path(X, y, vary=lgx.GroupLasso(1), l1_ratio=0.5)
    with pytest.raises(ValueError, match="the same constraint"):
        lgx.fit_path(X, y, vary=lgx.Bounds(0))


@pytest.mark.slow
def test_a_projection_keeps_a_saturated_column_finite():
    class Ball(lgx.ProximalPenalty):
        def value(self, weights):
            return jnp.where(jnp.linalg.norm(weights) <= 3.0001, 0.0, jnp.inf)

        def prox(self, weights, step):
            return optax.projections.projection_l2_ball(weights, 3.0)

    X, y = synthetic()
    for size in 1, 30, 1e4:
        assert lgx.fit(np.c_[size * y * (np.arange(200) < 20), X], y, penalty=Ball()).converged


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("Absolute must have two derivatives", lambda: dict(penalty=Absolute())),
        (
            "adds its weight decay",
            lambda: dict(solver=optax.adamw(0.1, weight_decay=0.5), max_steps=50),
        ),
        (
            "as labels",
            lambda: dict(
                solver=optax.partition(dict(a=optax.sgd(0.1)), lgx.LogisticRegression("a", "a"))
            ),
        ),
    ],
)
@pytest.mark.slow
def test_advice_names_the_likely_cause(message, options):
    with (
        pytest.raises((lgx.ConvergenceWarning, TypeError), match=message),
        jax.numpy_dtype_promotion("standard"),
    ):
        lgx.fit(*synthetic(), **options())


class Absolute(lgx.SmoothPenalty):
    def value(self, weights):
        return jnp.abs(weights).sum() / 10


@pytest.mark.slow
@pytest.mark.parametrize(("n", "strength", "offset"), [(200, 0.1, 5), (1000, 0.003, 1)])
def test_a_group_lasso_too_large_for_a_matrix_on_unscaled_columns(n, strength, offset):
    rng, groups = np.random.default_rng(n), np.arange(900) // 5
    Z, scales = rng.normal(size=(n, 900)), 10 ** rng.uniform(-1, 3, 900)
    X = ((Z + rng.uniform(0, offset, 900)) * scales).astype(np.float32)
    y = Z[:, :20] @ rng.normal(size=20) + rng.logistic(size=n) > 0
    result = lgx.fit(X, y, penalty=lgx.GroupLasso(strength, groups))
    assert result.converged

    X, w, threshold = X.astype(float), np.asarray(result.model.weights, float), strength * 5**0.5
    slope = (expit(X @ w + float(result.model.bias)) - y) @ (X - X.mean(0)) / n
    size = np.sqrt(np.bincount(groups, w * w))
    slope += threshold * w / np.maximum(size[groups], 1e-300)
    assert np.abs(slope / scales)[w != 0].max() < 1e-5
    assert (np.bincount(groups, slope**2)[size == 0] <= 1.01 * threshold**2).all()


class Differences(lgx.SmoothPenalty):
    matrix: np.ndarray

    def value(self, weights):
        return ((weights @ self.matrix.T) ** 2).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda D: lgx.Quadratic(D.T @ D),
        thorough(lambda D: lgx.Prior(np.pad(200 * D.T @ D, (0, 1)))),
        thorough(lambda D: (lgx.Quadratic(D.T @ D), lgx.Bounds(-9.0))),
        thorough(Differences),
    ],
)
def test_a_laplacian_that_is_flat_where_the_loss_is(make, k):
    """Along a shift of all classes, or along every level of a factor less the bias."""
    for seed in range(12):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(200, 6)) if k else np.eye(6)[rng.integers(6, size=200)]
        y = (X @ rng.normal(size=(6, k or 2)) + rng.gumbel(size=(200, k or 2))).argmax(1)
        D = np.diff(np.eye(6), 1 + seed % 2, axis=0) * rng.uniform(0.1, 1.5)

        def objective(theta, X=X, y=y, D=D):
            theta = theta.reshape(-1, 7)
            z = X @ theta[:, :6].T + theta[:, 6]
            log_p = log_softmax(z if k else np.c_[0 * z, z], axis=1)
            return ((theta[:, :6] @ D.T) ** 2).sum() / 2 - log_p[np.arange(200), y].mean()

        result = lgx.fit(X, y, n_classes=k, penalty=make(D))
        theta = np.float64(np.concatenate([result.model.weights, result.model.bias[..., None]], -1))
        least = scipy.optimize.minimize(objective, np.zeros(theta.size), tol=1e-8).fun
        assert objective(theta) < least * (1 + 1e-6) and np.abs(theta).max() < 10
        assert_close(result.loss, least, 2e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::logitax.ConvergenceWarning")
@pytest.mark.usefixtures("internals")
def test_a_fit_ends_though_rounding_makes_its_penalty_concave(monkeypatch):
    monkeypatch.setattr("logitax._objective.form._LARGEST_UNASKED_MATRIX", 0)
    (X, y), D = synthetic(d=6, k=3), np.diff(np.eye(6), 2, axis=0)
    for l2 in np.geomspace(1e-7, 1e-4, 10):
        result = lgx.fit(X, y, n_classes=3, l2=l2, penalty=lgx.Quadratic(1024 * D.T @ D))
        assert result.optimality >= 0


@pytest.mark.slow
@pytest.mark.parametrize("bounds", [(), thorough((lgx.Bounds(0.0),))])
def test_separation_in_a_laplacians_null_space_is_never_converged(bounds):
    levels, D = np.arange(240) % 8, np.delete(np.diff(np.eye(8), axis=0), 3, 0)  # Two components.
    labels = (levels > 3) | ((levels == 3) & (np.arange(240) < 100))
    for strength in 1e-6, 1e-3, 1.0:
        penalty = lgx.Quadratic(strength * D.T @ D), *bounds
        assert not fit_quietly(np.eye(8)[levels], labels, penalty=penalty).converged
        pure = np.where(levels == 7, True, np.arange(240) % 3 == 0)  # Its neighbour holds it.
        assert lgx.fit(np.eye(8)[levels], pure, penalty=penalty).converged


@pytest.mark.slow
def test_what_a_laplacian_leaves_free_has_no_error():
    dummies, D = np.c_[np.eye(8)[np.arange(200) % 8], X[:, 0]], np.diff(np.eye(9)[:8], 2, axis=0)
    for strength in np.geomspace(0.01, 3, 8):
        penalty = lgx.Quadratic(strength * D.T @ D)
        table = lgx.summary(lgx.fit(dummies, y, penalty=penalty).model, dummies, y, penalty=penalty)
        assert np.flatnonzero(np.isfinite(table.standard_error)).tolist() == [8]


def separable_by_class(seed):
    """A table, and whether each weight is in a random set of some size."""
    rng = np.random.default_rng(seed)
    table = np.c_[rng.normal(size=40), rng.random((40, 3)) < [0.3, 0.15, 0.1]]
    labels = np.r_[0, 1, 2, rng.integers(0, 3, 37)]
    for column in table.T[1:]:
        if rng.random() < 0.3:
            labels[3:][column[3:] > 0] = rng.integers(3)
    return table, labels, lambda share: rng.random((3, 4)) < share


def runs_off(table, labels, cannot_fall, cannot_rise):
    """By a linear program."""
    one = np.eye(3)
    margins = (one[labels, None] - one)[..., None] * np.c_[table, np.ones(40)][:, None, None]
    margins = margins.reshape(120, 15)
    limits = np.c_[cannot_fall - 1, [-1] * 3].ravel(), np.c_[1 - cannot_rise, [1] * 3].ravel()
    best = scipy.optimize.linprog(-margins.sum(0), -margins, np.zeros(120), bounds=np.c_[limits])
    return best.fun < -1e-6


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bounds", thorough("l1"), thorough("l2")])
def test_separation_is_judged_by_the_directions_that_each_weight_has_left(kind):
    verdicts = []
    for seed in range(100):
        table, labels, some = separable_by_class(seed)
        if kind == "bounds":
            floored, capped = some(0.7), some(0.5)
            limits = np.where(floored, 0, -np.inf), np.where(capped, 1, np.inf)
            options = dict(penalty=lgx.Bounds(*limits))
        else:
            floored = capped = some(0.7)
            options = {kind: 0.01 * floored}
        truth = "SEPARATED" if runs_off(table, labels, floored, capped) else "CONVERGED"
        status = lgx.Status(int(fit_quietly(table, labels, n_classes=3, **options).status)).name
        assert status in (truth, "STALLED")
        verdicts.append(status)
    assert verdicts.count("STALLED") <= 5
    assert min(verdicts.count("SEPARATED"), verdicts.count("CONVERGED")) >= 10


@pytest.mark.slow
@pytest.mark.thorough
def test_signs_that_many_weights_must_keep_may_stop_the_separation_or_not():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        table, labels = rng.normal(size=(60, 18)), np.arange(60) % 3
        is_positive = rng.random((3, 18)) < 0.6
        signs = lgx.Bounds(np.where(is_positive, 0, -np.inf), np.where(is_positive, np.inf, 0))
        assert lgx.fit(table, labels, n_classes=3, penalty=signs).converged
        wide = fit_quietly(rng.normal(size=(12, 40)), labels[:12] == 0, penalty=lgx.Bounds(0.0))
        assert wide.status == lgx.Status.SEPARATED


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("k", [None, 3])
def test_bounds_alone_do_not_drift_along_full_sets_of_dummies(k):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        table = np.c_[tuple(np.eye(size)[rng.integers(size, size=400)] for size in (4, 3))]
        logits = table @ rng.normal(size=(7, k or 2)) / 2
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        bounded = lgx.fit(table, labels, n_classes=k, penalty=lgx.Bounds(0.0))
        assert bounded.model.weights.max() < 30
        assert_close(bounded.loss, lgx.fit(table, labels, n_classes=k).loss, 1e-6)


@pytest.mark.slow
@pytest.mark.thorough
def test_bounds_do_not_hide_a_margin_that_rises_slowly(float64):
    for seed in range(6):
        table, labels = synthetic(64, seed=seed)
        table = np.round(8 * table) / 8
        table[:, 1], table[:, 2], labels[:2], labels[2:5] = -table[:, 0], table[:, 3], 1, 0
        table[:2, 1] += 1e-6  # Separated along the sum of the first two columns, which may rise.
        table[2:5, 2] += 1  # And along a fall of the third, which may not.
        fit = fit_quietly(table, labels, penalty=lgx.Bounds([0, 0, 0, -np.inf, -np.inf]))
        assert fit.status == lgx.Status.SEPARATED


@pytest.mark.slow
def test_a_penalty_with_a_constraint_is_in_the_loss_however_its_bound_rounds():
    class FlooredLasso(lgx.ProximalPenalty):
        floor: float

        def value(self, weights):
            return jnp.where((weights >= self.floor).all(), 0.05 * weights.sum(), jnp.inf)

        def prox(self, weights, step):
            return jnp.maximum(weights - 0.05 * step, self.floor)

    for seed in range(40):
        table, labels = synthetic(seed=seed)
        fit = lgx.fit(table, labels, penalty=FlooredLasso(0.1 + seed / 200), standardize=True)
        penalty = 0.05 * np.asarray(fit.model.weights) @ table.std(0)
        assert_close(fit.loss, reference.objective(fit.model, table, labels, 0) + penalty, 1e-5)


class PartialRidge(lgx.SmoothPenalty):
    strengths: jax.Array

    def value(self, weights):
        return (self.strengths * weights**2).sum()


class PartialLasso(lgx.ProximalPenalty):
    strengths: jax.Array

    def value(self, weights):
        return (self.strengths * jnp.abs(weights)).sum()

    def prox(self, weights, step):
        return jnp.sign(weights) * jnp.maximum(jnp.abs(weights) - step * self.strengths, 0)


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("penalty", [PartialRidge, PartialLasso])
def test_separation_along_the_weights_that_a_penalty_leaves_out(penalty):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        table = np.c_[rng.normal(size=40), rng.random((40, 3)) < [0.3, 0.15, 0.1]]
        labels, is_held = np.r_[:3, rng.integers(0, 3, 37)], rng.random((3, 4)) < 0.6
        labels[3:][table[3:, seed % 3 + 1] > 0] = 0
        strengths = jnp.asarray(is_held * 10 ** rng.uniform(-4, -1))
        result = fit_quietly(table, labels, n_classes=3, penalty=penalty(strengths))
        separated = reference.is_separated(table, labels, is_held)
        assert result.status == (lgx.Status.SEPARATED if separated else lgx.Status.CONVERGED), seed


@pytest.mark.slow
def test_separation_along_tied_weights_is_never_converged():
    class Differences(lgx.SmoothPenalty):
        def value(self, weights):
            return (jnp.diff(weights[..., 1:]) ** 2).sum() / 100

    for seed in range(60):
        rng = np.random.default_rng(seed)
        table = np.c_[rng.normal(size=40), rng.random((40, 3)) < 0.2] * [1, 0.25, 1, 4]
        labels = np.where(table[:, 1:].any(1), 0, rng.integers(0, 3, 40))
        assert not fit_quietly(table, labels, n_classes=3, penalty=Differences()).converged


@pytest.mark.slow
def test_a_penalty_that_levels_off_stops_no_weight():
    class SoftHinge(lgx.SmoothPenalty):
        strength: float
        is_diagonal = True

        def value(self, weights):
            return self.strength * (jnp.sqrt(0.01 + weights**2) - weights).sum()

    table, labels = synthetic()
    table = np.c_[table, (labels == 1) & (np.arange(len(labels)) < 30)]
    for strength in 0.1, 0.03, 0.01, 1e-3, 1e-4:
        fit = fit_quietly(table, labels, penalty=SoftHinge(strength))
        assert fit.status == lgx.Status.SEPARATED


class FusedPairs(lgx.ProximalPenalty):
    def value(self, weights):
        return jnp.abs(weights[::2] - weights[1::2]).sum() / 100

    def prox(self, weights, step):
        half = jnp.clip((weights[::2] - weights[1::2]) / 2, -step / 100, step / 100)
        return weights - jnp.stack([half, -half], 1).ravel()


@pytest.mark.slow
@pytest.mark.parametrize(
    "penalty", [FusedPairs(), lgx.Quadratic(np.kron(np.eye(3), [[1, -1], [-1, 1]]) / 100)]
)
def test_separation_along_weights_that_must_move_together(penalty):
    directions = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1], [1, -1, 0, 0, 0, 0]])
    for seed in range(60):
        rng, direction = np.random.default_rng(seed), directions[seed % 3]
        table, j = rng.integers(-3, 4, (300, 6)), direction.argmax()
        table[:, j] -= table @ direction  # So that it moves only the first three rows.
        labels = rng.random(300) < expit(table @ rng.normal(size=6) / 5)
        table[:3, j], labels[:3] = table[:3, j] + 1, True
        status = fit_quietly(table * rng.choice([1, 16]), labels, penalty=penalty).status
        is_open = (direction[::2] == direction[1::2]).all()
        assert status == (lgx.Status.SEPARATED if is_open else lgx.Status.CONVERGED), seed


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [PartialRidge, PartialLasso])
def test_a_penalty_stops_a_column_of_large_numbers(penalty):
    table, labels = synthetic()
    is_rare = (labels == 1) & (np.arange(len(labels)) < 60)
    for size in 1e3, 1e6, 1e9:
        fit = fit_quietly(np.c_[table, size * is_rare], labels, penalty=penalty(jnp.full(6, 1e-4)))
        assert fit.status != lgx.Status.SEPARATED


class Linex(lgx.SmoothPenalty):
    def value(self, weights):
        return (jnp.exp(weights) - weights - 1).sum() / 1000


class Barrier(lgx.ProximalPenalty):
    def value(self, weights):
        return (weights - jnp.log(jnp.maximum(weights, 0)) - 1).sum() / 100

    def prox(self, weights, step):
        moved = weights - step / 100
        return (moved + jnp.sqrt(moved * moved + step / 25)) / 2  # A very long step overflows.


@pytest.mark.slow
@pytest.mark.parametrize(("penalty", "sign"), [(Linex(), -1), (Barrier(), 1)])
def test_a_penalty_that_is_far_steeper_on_one_side_stops_both(penalty, sign):
    column = synthetic()[0][:, :1]
    fit = fit_quietly(np.c_[column, column], sign * column[:, 0] > 0, penalty=penalty)
    assert fit.converged and fit.optimality < 1e-6


@pytest.mark.slow
def test_a_weight_at_the_end_of_a_flat_shift_spoils_no_derivative(float64):
    """With four classes and equal strengths, a weight can be zero with its slope on the kink."""

    def held_out(strength, table, labels):
        result = lgx.fit(table[:120], labels[:120], n_classes=4, l1=jnp.full((4, 6), strength))
        return lgx.loss(result.model, table[120:], labels[120:])

    both = jax.jit(jax.value_and_grad(held_out))
    for seed in range(20):
        data = synthetic(200, 6, 4, seed)
        up, down = (float(both(0.01 + h, *data)[0]) for h in (1e-7, -1e-7))
        assert both(0.01, *data)[1] == pytest.approx((up - down) / 2e-7, rel=1e-3, abs=1e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_second_derivatives_just_after_a_group_enters():
    table, labels = synthetic(200, 6, 4)
    targets = np.eye(4)[labels]
    top = np.linalg.norm(table.T @ (targets - targets.mean(0)), axis=1).max() / 200

    def weights(strength, table):
        return lgx.fit(table, labels, n_classes=4, penalty=lgx.GroupLasso(strength)).model.weights

    second = jax.jacfwd(jax.jacfwd(weights))(np.float32(0.999 * top), np.float32(table))
    with jax.enable_x64(True):
        up, at, down = (np.asarray(weights((0.999 + h) * top, table)) for h in (5e-4, 0, -5e-4))
    assert_close(second, (up - 2 * at + down) / (5e-4 * top) ** 2, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [lgx.GroupLasso, thorough(Norm)])
def test_a_fit_with_one_class_has_no_derivative_in_its_strength(penalty):
    table, labels = synthetic(200, 6, 4)

    def first(strength):
        result = lgx.fit(table, 0 * labels, n_classes=4, l2=1e-3, penalty=penalty(strength))
        return result.model.weights[0].sum()

    assert jax.jit(jax.grad(first))(0.01) == 0
