"""`fit` under `jit`, `vmap` and `jax.export`."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from support import assert_close, breast_cancer, replaced, synthetic

import logitax as lgx
from logitax._core.lanes import one_lane_at_a_time

X, y = synthetic()


@pytest.mark.slow
def test_a_sweep_of_200_penalties_matches_float64():
    X, y = breast_cancer()
    grid = np.logspace(-5, 0, 200)
    optima = [reference.optimum(X, y, l2).weights for l2 in grid]
    sweep = jax.jit(lambda X, y: jax.vmap(lambda l2: lgx.fit(X, y, l2=l2))(grid))
    for shift in range(0, 500, 50):  # Each order of the rows rounds differently.
        fits = sweep(np.roll(X, shift, axis=0), np.roll(y, shift))
        assert fits.converged.all()
        assert_close(list(np.asarray(fits.model.weights)), optima, 1e-3)


def test_an_empty_sweep_has_no_fits():
    fits = jax.eval_shape(jax.vmap(lambda l2: lgx.fit(X, y, l2=l2)), jnp.zeros(0))
    assert fits.model.weights.shape == (0, 5)


@pytest.mark.slow
def test_nested_maps_over_weights_labels_and_penalties():
    rng = np.random.default_rng(0)
    weights, labels, grid = rng.poisson(1, (3, 200)), np.stack([y, rng.random(200)]), [0.0, 0.1]

    def one(weight, y, l2):
        return lgx.fit(X, y, l2=l2, sample_weight=weight)

    mapped = jax.vmap(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None)), (0, None, None))
    fits = jax.jit(mapped)(weights, labels, jnp.array(grid))
    assert fits.converged.all()
    assert eqx.tree_equal(jax.jit(lambda k: fits[..., k])(1), fits[:, :, 1])
    for i, j, k in np.ndindex(3, 2, 2):
        assert (
            reference.gap(fits[i, j, k], X, labels[j], l2=grid[k], sample_weight=weights[i]) < 1e-6
        )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices run all lanes at once")
def test_only_the_lanes_that_need_costly_work_get_it():
    def lane(needed, x, shared):
        return one_lane_at_a_time(lambda x, shared: (x * shared, x.sum() > 1), needed)(x, shared)

    rng = np.random.default_rng(0)
    needed, x, shared = rng.random((3, 4)) < 0.5, rng.random((4, 2)), rng.random((3, 2))
    needed[1] = False
    nested = jax.vmap(jax.vmap(lane, (0, 0, None)), (0, None, 0))
    products, flags = jax.jit(nested)(needed, x, shared)
    assert_close(products, needed[..., None] * x * shared[:, None], 1e-6)
    assert (flags == needed & (x.sum(1) > 1)).all()


@pytest.mark.slow
def test_nested_lanes_that_need_different_numbers_of_hessians():
    (X, y), grid = breast_cancer(), np.float32([0, 1e-7, 1e-4, -1, 1])
    weights = np.random.default_rng(0).poisson(2, (2, len(y)))

    def one(weight, l2):
        return lgx.fit(X, y, l2=l2, sample_weight=weight)

    fits = jax.jit(jax.vmap(jax.vmap(one, (None, 0)), (0, None)))(weights, grid)
    assert fits.status.tolist() == 2 * [[lgx.Status.SEPARATED, 0, 0, lgx.Status.INVALID_INPUT, 0]]
    for i, j in itertools.product((0, 1), (1, 2, 4)):
        assert reference.gap(fits[i, j], X, y, l2=grid[j], sample_weight=weights[i]) < 1e-6


@pytest.mark.slow
def test_lanes_whose_rows_lie_far_apart():
    apart, near = replaced(X, np.s_[80:, 0], 1.7e9), np.arange(200) < 80
    fits = jax.vmap(lambda w: lgx.fit(apart, y, l2=1e-3, sample_weight=w))(np.stack([near, ~near]))
    assert fits.converged[0]
    assert reference.gap(fits[0], X[:80], y[:80], l2=1e-3) < 1e-6
    assert reference.gap(fits[1], apart[80:], y[80:], l2=1e-3) < 1e-6


def test_failed_lanes_change_no_other():
    Xs, ys = map(np.stack, zip(*(synthetic(seed=seed) for seed in range(4)), strict=True))
    mapped = jax.jit(jax.vmap(lgx.fit))
    clean = mapped(Xs, ys)
    spoiled = mapped(replaced(Xs, (1, 5, 0), np.nan), replaced(ys, 2, Xs[2, :, 0] > 0))
    assert spoiled.status.tolist() == [0, lgx.Status.INVALID_INPUT, lgx.Status.SEPARATED, 0]
    assert spoiled.steps[1] == 0
    for lane in 0, 3:
        assert eqx.tree_equal(spoiled[lane], clean[lane])
        assert reference.gap(clean[lane], Xs[lane], ys[lane]) < 1e-6


@pytest.mark.parametrize("solver", [lgx.GradientDescent, optax.sgd])
@pytest.mark.slow
def test_a_map_over_learning_rates_and_plateaus(solver):
    def one(rate, tol):
        stopping = lgx.Plateau(tol)
        return lgx.fit(X, y, l2=0.1, solver=solver(rate), early_stopping=stopping, max_steps=300)

    fits = jax.jit(jax.vmap(one))(jnp.array([1, 1e-3, 1e-3, 1e3]), jnp.array([0, 1, 0, 0.0]))
    names = [lgx.Status(code).name for code in fits.status]
    assert names == ["CONVERGED", "EARLY_STOPPED", "MAX_STEPS", "DIVERGED"]
    assert fits.steps[1:3].tolist() == [22, 300]


def test_an_optax_rate_has_no_derivative():
    assert jax.grad(lambda rate: lgx.fit(X, y, l2=0.1, solver=optax.adam(rate)).loss)(0.1) == 0


def test_accumulated_steps_are_a_solver():
    solver = optax.MultiSteps(optax.sgd(1.0), 2)
    assert reference.gap(lgx.fit(X, y, l2=0.1, solver=solver), X, y, l2=0.1) < 1e-6


def test_a_failed_round_does_not_poison_a_scan():
    def refit(model, seen):
        weight = jnp.arange(200) < seen
        result = lgx.fit(X, y, l2=0.1, penalize_bias=True, sample_weight=weight, init=model)
        return result.model, result

    fits = jax.lax.scan(refit, lgx.LogisticRegression.zeros(5), jnp.array([0, 10, 20]))[1]
    assert fits.status.tolist() == [lgx.Status.INVALID_INPUT, 0, 0]
    assert reference.gap(fits[1], X[:10], y[:10], l2=0.1, penalize_bias=True) < 1e-6


def test_new_numbers_compile_nothing(compilations):
    def run(value):
        solver, stopping = lgx.GradientDescent(value), lgx.Plateau(value / 1e9)
        return lgx.fit(X, y, l2=value, tol=value / 1e4, solver=solver, early_stopping=stopping)

    run(0.5)
    assert compilations
    compilations.clear()
    run(0.3), run(1), run(np.float32(0.2))
    assert not compilations


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        jax.checkpoint,
        jax.pmap,
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: jax.shard_map(
            f, mesh=jax.sharding.Mesh(jax.devices(), "i"), in_specs=jax.P("i"), out_specs=jax.P("i")
        ),
        jax.vmap,
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: jax.grad(lambda x: f(x).sum()),
    ],
    ids=["jit", "checkpoint", "pmap", "scan", "shard_map", "vmap", "jit_vmap", "grad"],
)
def test_a_fit_that_reads_nothing_traced_works_inside_a_trace(transform):
    scaled_loss = transform(lambda scale: scale * lgx.fit(X, y, l2=0.1).loss)
    scales = np.ones(jax.device_count(), np.float32)
    assert_close(scaled_loss(scales), scales * lgx.fit(X, y, l2=0.1).loss, 1e-6)


def test_export():
    assert "callback" not in str(jax.make_jaxpr(lgx.fit)(X, y))
    arrays = np.float32(X), np.float32(y)

    def through_bytes(function, *arguments):
        data = jax.export.export(jax.jit(function))(*arguments).serialize()
        return jax.export.deserialize(data).call(*arguments)

    result = through_bytes(lgx.fit, *arrays)
    assert reference.gap(result, X, y) < 1e-6
    for model in result.model, lgx.SoftmaxRegression(np.eye(3, 5), None):
        exported = through_bytes(lgx.predict_proba, model, arrays[0])
        assert_close(exported, lgx.predict_proba(model, X), 1e-6)
    assert through_bytes(lgx.summary, result.model, *arrays).names[-2:] == ("x4", "bias")

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), np.float32)
    exported = jax.export.export(jax.jit(lambda X: lgx.predict_proba(result.model, X)))(rows)
    assert_close(exported.call(arrays[0][:7]), lgx.predict_proba(result.model, X[:7]), 1e-6)


@pytest.mark.slow
def test_export_of_a_sweep_of_any_length():
    X, y = synthetic(600, 20)
    sweep = jax.jit(jax.vmap(lambda l2: lgx.fit(X, y, l2=l2)))
    grid = jax.ShapeDtypeStruct(jax.export.symbolic_shape("lanes"), np.float32)
    fits = jax.export.export(sweep)(grid).call(np.float32([0, 0.1]))
    assert fits.converged.all() and reference.gap(fits[0], X, y) < 1e-6


@pytest.mark.parametrize(
    ("rows", "mapped"), [(10**5, "l2"), (10**6, "l2"), (10**5, "sample_weight")]
)
@pytest.mark.slow
def test_a_sweep_plans_no_array_of_lanes_by_rows_by_features(rows, mapped):
    def sweep(X, y, values):
        return jax.vmap(lambda value: lgx.fit(X, y, **{mapped: value}))(values)

    shapes = (rows, 200), (rows,), (50,) if mapped == "l2" else (50, rows)
    compiled = (
        jax.jit(sweep).lower(*(jax.ShapeDtypeStruct(s, np.float32) for s in shapes)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 4 * rows * (200 + 50)


@pytest.mark.slow
def test_one_progress_bar_follows_a_jitted_sweep(capsys):
    sweep = jax.jit(jax.vmap(lambda l2: lgx.fit(X, y, l2=l2, progress=True)))
    for _ in range(2):
        steps = int(sweep(jnp.array([1e-3, 10, -1])).steps.max())
        jax.effects_barrier()
        output = capsys.readouterr().err
        assert output.count("\n") == 1
        assert f"{steps}/{steps}" in output
