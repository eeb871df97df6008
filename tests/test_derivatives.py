"""Implicit derivatives against finite differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.experimental.sparse import BCOO
from support import assert_close, breast_cancer, replaced, synthetic, thorough

import logitax as lgx


def central_difference(function, arguments, name, direction, h=1e-5):
    up, down = (function(arguments | {name: arguments[name] + s * direction}) for s in (h, -h))
    return (up - down) / (2 * h)


def readout(fit):
    weights = fit.weights.ravel()
    return weights @ np.cos(np.arange(len(weights))) + (fit.bias**2).sum()


def arguments_for(X, y, l2, rng):
    weight, offset = rng.uniform(0.5, 2, len(y)), rng.normal(size=len(y)) / 3
    return dict(X=X, y=0.001 + 0.998 * y, sample_weight=weight, offset=offset, l2=l2)


def test_forward_mode_outside_jit_where_only_the_tangents_are_mapped():
    X, y = synthetic()
    model = lgx.LogisticRegression(np.ones(5), 0.0)
    assert_close(jax.jacfwd(lambda l2: lgx.loss(model, X, y, l2=l2))(0.1), 2.5, 1e-6)


@pytest.mark.slow
def test_a_derivative_along_nearly_collinear_columns():
    """An offset that two columns can make up is taken out of their weights."""
    z, y = synthetic(400, 2)
    X = np.float32(np.c_[z[:, 0], z[:, 0] + z[:, 1] / 2000])

    def weights(t):
        return lgx.fit(X, y, offset=t * (X[:, 1] - X[:, 0])).model.weights

    assert_close(jax.jacfwd(weights)(0.0), np.array([1, -1]), 1e-2)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-6), (False, 1e-2)])
def test_every_argument_against_an_independent_solver(x64, tolerance):
    rng = np.random.default_rng(0)
    arguments = arguments_for(*breast_cancer(), np.full(30, 1e-4), rng)

    def ours(arguments):
        result = lgx.fit(**arguments)
        return jnp.stack([readout(result.model), result.loss])

    def truth(arguments):
        fit = reference.optimum(**arguments)
        return np.array([readout(fit), fit.loss])

    with jax.enable_x64(x64):
        jacobian = jax.device_get(jax.jit(jax.jacrev(ours))(arguments))
    for name, value in arguments.items():
        direction = rng.normal(size=value.shape) * {"l2": 1e-4, "y": 0.005}.get(name, 1)
        derivative = jacobian[name].reshape(2, -1) @ direction.ravel()
        expected = central_difference(truth, arguments, name, direction)
        np.testing.assert_allclose(derivative, expected, rtol=tolerance, err_msg=name)


@pytest.mark.slow
def test_transforms_nest(float64):
    X, y = synthetic()

    def ours(l2):
        return readout(lgx.fit(X * (1 + l2), y, l2=l2).model)

    def truth(l2):
        return readout(reference.optimum(X * (1 + l2), y, l2))

    grid, h = np.array([0.01, 0.3]), 1e-5
    down, middle, up = (np.array([truth(l2 + s) for l2 in grid]) for s in (-h, 0, h))
    first, second = (up - down) / (2 * h), (up - 2 * middle + down) / h**2
    assert_close(jax.jit(jax.vmap(jax.grad(ours)))(grid), first, 1e-6)
    assert_close(jax.jit(jax.grad(lambda grid: jax.vmap(ours)(grid).sum()))(grid), first, 1e-6)
    assert_close(jax.jvp(ours, (0.01,), (1.0,))[1], first[0], 1e-6)
    assert_close(jax.jit(jax.hessian(ours))(0.01), second[0], 1e-5)
    assert_close(jax.jit(jax.grad(jax.grad(ours)))(0.01), second[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ridge", "path", thorough("firth")])
def test_a_second_derivative_passes_through_a_scan(float64, kind):
    X, y = synthetic()

    def one(s):
        if kind == "path":
            return readout(lgx.fit_path(X + 5, y, s * jnp.array([1.0, 5.0])).fits[0].model)
        options = dict(l2=s) if kind == "ridge" else dict(firth=True, sample_weight=1 + 9 * s * y)
        return readout(lgx.fit(X + 5, y, **options).model)

    def scanned(s, factor=1.0):
        items = jnp.full(2, factor), jnp.full(2, s)
        return jax.lax.map(lambda item: item[0] * one(item[1]), items).mean()

    h, plain = 1e-4, jax.jit(one)
    down, middle, up = (plain(0.1 + s) for s in (-h, 0, h))
    assert_close(jax.jit(jax.hessian(scanned))(0.1), (up - 2 * middle + down) / h**2, 1e-4)
    if kind == "ridge":  # The inner derivative does not even reach the fit.
        mixed = jax.grad(lambda s: jax.grad(scanned, 1)(s, 1.0))
        assert_close(jax.jit(mixed)(0.1), (up - down) / (2 * h), 1e-5)


@pytest.mark.slow
def test_failed_lanes_contribute_exactly_nothing():
    Xs, ys = map(np.stack, zip(*(synthetic(seed=seed) for seed in range(4)), strict=True))
    Xs, ys = replaced(Xs, (1, 5, 0), np.nan), replaced(ys, 2, Xs[2, :, 0] > 0)
    held_out = synthetic(seed=9)

    def total(shared, Xs, ys):
        def lane(X, y):
            result = lgx.fit(X + shared["shift"], y, l2=shared["l2"])
            score = lgx.loss(result.model, held_out[0] * shared["shift"], held_out[1])
            return jnp.where(result.converged, score + readout(result.model), 0)

        return jax.vmap(lane)(Xs, ys).sum()

    shared, gradient = dict(shift=jnp.ones((1, 5)), l2=0.0), jax.jit(jax.grad(total, (0, 1)))
    everything, by_row = gradient(shared, Xs, ys)
    assert_close(everything, gradient(shared, Xs[::3], ys[::3])[0], 1e-5)
    assert (by_row[1:3] == 0).all()


def noisy_loss(logits, labels, noise):
    return jax.nn.softplus(logits + noise) - labels * logits


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        lambda s, m: dict(penalty=lgx.Quadratic(s, mean=m), standardize=True),
        lambda s, m: dict(l2=s, loss_fn=noisy_loss, row_data=jnp.full(200, m)),
        thorough(lambda s, m: dict(penalty=lgx.Prior(s, mean=m))),
        thorough(lambda s, m: dict(l2=s, loss_fn=lambda z, y: noisy_loss(s * z, y, m))),
    ],
)
def test_nor_does_a_lane_with_nan_in_its_own_loss_or_penalty(options):
    X, y = synthetic()

    def total(shared, means):
        def lane(mean):
            result = lgx.fit(shared[0], y, sample_weight=shared[1], **options(shared[2], mean))
            return jnp.where(result.converged, result.loss + readout(result.model), 0)

        return jax.vmap(lane)(means).sum()

    shared, gradient = (X, np.ones(200), 0.9), jax.jit(jax.grad(total))
    twice = gradient(shared, jnp.array([0.1, 0.1]))
    for invalid in np.nan, np.inf:
        once = gradient(shared, jnp.array([0.1, invalid]))
        assert_close([2 * each for each in once], list(twice), 1e-4)


@pytest.mark.slow
def test_redundant_columns_and_rows_leave_the_derivative_of_predictions_alone():
    X, y = synthetic()

    def prediction(y, X):
        return lgx.predict_proba(lgx.fit(X, y).model, X)[0]

    gradient = jax.jit(jax.grad(prediction))
    doubled = gradient(np.r_[y, y], np.tile(np.c_[X, X[:, :2], np.ones(200)], (2, 1)))
    assert_close(2 * doubled[:200], gradient(y, X), 1e-3)


@pytest.mark.slow
def test_a_problem_too_large_for_its_hessian(float64):
    X, y = synthetic(40, 20_000)
    basis = np.linalg.qr(X.T)[0]  # The optimum lies in the span of the rows.

    def truth(arguments):
        return (reference.optimum(X @ basis, y, **arguments).weights ** 2).sum()

    ours = jax.jit(jax.grad(lambda l2, X: (lgx.fit(X, y, l2=l2).model.weights ** 2).sum()))
    assert_close(ours(10.0, X), central_difference(truth, dict(l2=10.0), "l2", 10) / 10, 1e-6)


@pytest.mark.parametrize(("k", "l1"), [(3, None), (None, 0.03), (3, 0.03)])
@pytest.mark.slow
def test_softmax_and_elastic_net(float64, k, l1):
    rng = np.random.default_rng(1)
    X, y = synthetic(k=k)
    y = 0.05 + 0.85 * (y if k is None else np.eye(k)[y])
    arguments = dict(X=X * [1, 3, 1, 1, 1] + 4, y=y, sample_weight=rng.uniform(0.5, 2, 200))
    arguments |= dict(offset=rng.normal(size=y.shape), l2=np.array(0.01))
    arguments |= {} if l1 is None else dict(l1=np.full(5, l1))

    def ours(arguments):
        model = lgx.fit(**arguments, n_classes=k).model
        return readout(model), (model.weights == 0).any()

    both = jax.jit(jax.value_and_grad(ours, has_aux=True))
    (_, has_zeros), gradient = both(arguments)
    assert has_zeros == (l1 is not None)
    for name, value in arguments.items():
        direction = rng.normal(size=value.shape) / 10
        if name == "y" and k:
            direction -= direction.mean(1, keepdims=True)
        expected = central_difference(lambda a: both(a)[0][0], arguments, name, direction, 1e-4)
        np.testing.assert_allclose((gradient[name] * direction).sum(), expected, 1e-5, err_msg=name)


@pytest.mark.parametrize(("d", "l1"), [(64, 1e-3), (300, None)])
@pytest.mark.slow
def test_few_shot_episodes_with_duplicated_rows(d, l1):
    episodes = np.random.default_rng(0).normal(size=(3, 20, d))
    labels = np.arange(20) % 5

    def query_loss(X):
        fit = lgx.fit(jnp.tile(X[:10], (2, 1)), labels, l2=1e-2, l1=l1, n_classes=5)
        return lgx.loss(fit.model, X[10:], labels[10:]), fit.converged

    gradient, converged = jax.jit(jax.vmap(jax.grad(query_loss, has_aux=True)))(episodes)
    assert converged.all()
    assert np.isfinite(gradient).all()
    assert np.abs(gradient[:, :10]).max() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_column_that_hardly_curves_spoils_no_other_derivative(seed):
    """A rare amount comes only with one label, but for one held-out row."""
    table, labels = synthetic(400, 30, seed=seed)
    table = np.float64(table).cumsum(1)
    table[:, 0] = 0
    table[[*np.flatnonzero(labels)[:5], np.flatnonzero(labels == 0)[-1]], 0] = 1e4

    def held_out(weights, **more):
        model = lgx.fit(table[:300], labels[:300], l2=1e-5, sample_weight=weights, **more).model
        return lgx.loss(model, table[300:], labels[300:])

    gradient = np.float64(jax.grad(held_out)(np.ones(300, np.float32)))
    ordinary = table[:300, 0] == 0
    for way in np.random.default_rng(0).normal(size=(3, 300)) * ordinary:
        with jax.enable_x64(True):
            up, down = (float(held_out(1 + h * way, solver=lgx.Newton())) for h in (1e-3, -1e-3))
        assert abs(gradient @ way - (up - down) / 2e-3) < 2e-2 * np.linalg.norm(gradient[ordinary])


def few_rows_of_large_columns(rng):
    table = rng.normal(size=(130, 80)) * 10 ** rng.uniform(-1, 4, 80)
    return table, rng.integers(0, 5, 130), np.zeros((130, 5)), dict(l2=1e-3)


def a_class_with_no_rows(rng):
    table, labels = synthetic(400, 6, 5, rng.integers(100))
    labels[:300] %= 4
    table = (table + 3) * np.logspace(-1, 3, 6)
    return table, labels, np.zeros((400, 5)), dict(l2=1e-5, penalize_bias=True)


def a_class_masked_on_a_level(rng):
    table, labels = synthetic(400, 6, 5, rng.integers(100))
    table[:, 0] = (labels != 1) & (rng.random(400) < 0.3)
    return table, labels, np.where(table[:, :1] * np.arange(5) == 1, -np.inf, 0), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "draw",
    [few_rows_of_large_columns, *map(thorough, [a_class_with_no_rows, a_class_masked_on_a_level])],
)
def test_a_softmax_that_hardly_curves_in_float32(draw):
    rng = np.random.default_rng(0)
    table, labels, offset, options = draw(rng)
    n = len(labels) - 100

    def fit(change, **more):
        more |= dict(sample_weight=1 + change[:, 0], offset=offset[:n], n_classes=5)
        return lgx.fit(table[:n] * (1 + change[:, 1:]), labels[:n], **options, **more).model

    def held_out(change, **more):
        return lgx.loss(fit(change, **more), table[n:], labels[n:], offset=offset[n:])

    zero = np.zeros((n, 1 + table.shape[1]))
    with jax.enable_x64(True):  # In float32 the objective does not place the class with no rows.
        best = jax.tree.map(np.float32, fit(zero, solver=lgx.Newton()))
    gradient = np.float64(jax.grad(held_out)(np.float32(zero), init=best, max_steps=0))
    for columns in slice(1), slice(1, None):  # The rows' weights, and their entries.
        way = replaced(zero, (..., columns), rng.normal(size=zero[:, columns].shape))
        with jax.enable_x64(True):
            up, down = (float(held_out(h * way, solver=lgx.Newton())) for h in (3e-4, -3e-4))
        error = np.sum(gradient * way) - (up - down) / 6e-4
        assert abs(error) < 3e-3 * np.linalg.norm(gradient[:, columns])


def test_init_has_no_derivative_and_early_stopping_refuses_one():
    X, y = synthetic()
    start = lgx.LogisticRegression.zeros(5)
    gradient = jax.jit(jax.grad(lambda init: readout(lgx.fit(X, y, init=init).model)))(start)
    assert not gradient.weights.any()
    stopped = jax.grad(lambda l2: lgx.fit(X, y, l2=l2, early_stopping=lgx.Plateau(1e-3)).loss)
    with pytest.raises(ValueError, match="`early_stopping` cannot be differentiated"):
        stopped(0.1)


def assert_has_the_slope_from_the_right(function):
    at = jax.jit(jax.value_and_grad(function))
    (value, slope), (further, _) = at(0.0), at(1e-6)
    assert_close(slope, (further - value) / 1e-6, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [dict(l2=np.tile([0, 1, 1, 1, 1], (3, 1))), thorough(dict(penalty=lgx.Quadratic(range(5))))],
)
def test_a_softmax_weight_that_a_quadratic_penalty_leaves_free(float64, options):
    X, y = synthetic(k=3)
    assert_has_the_slope_from_the_right(
        lambda t: lgx.fit(X + t * X**2, y, n_classes=3, **options).model.weights[0, 0]
    )


@pytest.mark.slow
def test_a_group_lasso_of_no_strength(float64):
    X, y = synthetic()
    assert_has_the_slope_from_the_right(
        lambda t: lgx.fit(X, y, penalty=lgx.GroupLasso(t)).model.weights[1]
    )


@pytest.mark.slow
def test_a_stored_zero_and_a_row_of_no_weight_in_sparse_data(float64):
    X, y = synthetic(40)
    sparse = BCOO.fromdense(np.where(X > -0.5, X + 3, 0))

    def left_out(t):
        rows = BCOO((sparse.data.at[12].set(t), sparse.indices), shape=sparse.shape)
        options = dict(l2=0.1, standardize=True, sample_weight=jnp.ones(40).at[-5:].set(t))
        logits = lgx.loo_logits(lgx.fit(rows, y, **options).model, rows, y, **options)
        return logits[sparse.indices[12, 0]]

    assert_has_the_slope_from_the_right(left_out)


@pytest.mark.slow
def test_a_plain_call_has_a_zero_derivative_in_its_start():
    X, y = synthetic()

    def loss(weights):
        return lgx.fit(X, y, l2=0.1, init=lgx.LogisticRegression(weights, 0.0)).loss

    assert not jax.grad(loss)(jnp.ones(X.shape[1])).any()


@pytest.mark.slow
def test_a_firm_prior_on_the_bias_beside_columns_far_from_zero():
    Z, y = synthetic(300, 3)
    center, scale = np.array([2010, 1.7e9, 0]), np.array([5, 1e7, 1])
    X = np.float32(Z * scale + center)

    def weights(mean):
        return lgx.fit(X, y, penalty=lgx.Prior(100.0, mean)).model.weights

    found, derivative = jax.jvp(weights, (np.zeros(4, "f4"),), (np.float32(1 / np.r_[scale, 1]),))
    # The same in float64, in centred and scaled columns.
    rows, to_user = np.c_[(X - center) / scale, np.ones(300)], np.diag(1 / np.r_[scale, 1])
    to_user[-1, :-1] = -center / scale
    theta, prior = np.zeros(4), 100 * to_user.T @ to_user
    for _ in range(20):
        p = 1 / (1 + np.exp(-rows @ theta))
        hessian = rows.T * p * (1 - p) @ rows + prior
        theta -= np.linalg.solve(hessian, (p - y) @ rows + prior @ theta)
    expected = np.linalg.solve(hessian, 100 / np.r_[scale, 1] @ to_user)
    assert_close((found * scale, derivative * scale), (theta[:3], expected[:3]), 1e-3)
