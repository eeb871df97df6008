"""Fits on four CPU devices, and in two processes, against the fit on one device."""

import functools
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from jax.sharding import AxisType, NamedSharding
from support import assert_close, heavy_tails, make_mesh, replaced, slow_but, synthetic, thorough

import logitax as lgx

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
GRID = np.array([0.0, 0.1], np.float32)


def rows(n=240):
    """Sorted by label, so that a shard holds one class, and the last quarter is padding."""
    X, y = synthetic(n * 3 // 4)
    order = np.argsort(y)
    X = np.pad((X * [1, 10, 1, 1, 1] + [0, 0, 2000, 0, 0])[order], ((0, n // 4), (0, 0)))
    y = np.pad(y[order], (0, n // 4), constant_values=np.nan)
    return np.float32(X), np.float32(y), np.float32(np.arange(n) < n * 3 // 4)


def mesh(axis_type=AxisType.Explicit):
    return make_mesh((4,), ("i",), axis_types=(axis_type,))


def sweep(X, y, weight, grid=GRID, **options):
    return jax.vmap(lambda l2: lgx.fit(X, y, l2=l2, sample_weight=weight, **options))(grid)


def by_pmap(X, y, weight, grid):
    shards = (a.reshape(4, -1, *a.shape[1:]) for a in (X, y, weight))
    local = functools.partial(sweep, axis_name="i")
    return jax.pmap(local, "i", in_axes=(0, 0, 0, None))(*shards, grid)[3]


def by_shard_map(X, y, weight, grid, **options):
    local = functools.partial(sweep, axis_name="i", **options)
    specs = (jax.P("i"),) * 3 + (jax.P(),)
    return jax.shard_map(local, mesh=mesh(), in_specs=specs, out_specs=jax.P())(X, y, weight, grid)


def shard(arrays, axis_type=AxisType.Explicit):
    return jax.device_put(arrays, NamedSharding(mesh(axis_type), jax.P("i")))


ROW_WAYS = {
    "pmap": (by_pmap, lambda arrays: arrays),
    "shard_map": (by_shard_map, shard),
    "explicit": (sweep, shard),
    "auto": (sweep, lambda arrays: shard(arrays, AxisType.Auto)),
}


def with_gradients(way):
    def score(*arguments):
        fits = way(*arguments)
        return (fits.model.weights**2).sum() + fits.loss.sum(), fits

    return jax.grad(score, (0, 1, 2, 3), has_aux=True)


@functools.cache
def single_device_gradients():
    return jax.jit(with_gradients(sweep))(*rows(), GRID)[0]


def assert_optimal(fits, X, y, weight, grid=GRID):
    fits, real = jax.device_get(fits), weight > 0
    assert fits.converged.all()
    for index in np.ndindex(grid.shape):
        assert reference.gap(fits[index], X[real], y[real], l2=float(grid[index])) < 1e-6


@pytest.mark.parametrize("name", slow_but(ROW_WAYS, "explicit"))
def test_rows_over_devices(name):
    (way, place), (X, y, weight) = ROW_WAYS[name], rows()
    run = with_gradients(way) if name == "pmap" else jax.jit(with_gradients(way))
    gradients, fits = run(*place((X, y, weight)), GRID)
    assert_optimal(fits, X, y, weight)
    assert_close(gradients, single_device_gradients(), 2e-3)

    gradients, fits = run(*place((replaced(X, (70, 1), np.nan).astype("f4"), y, weight)), GRID)
    assert (np.asarray(fits.status) == lgx.Status.INVALID_INPUT).all()
    assert not any(np.asarray(gradient).any() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shard_map", thorough("explicit")])
def test_a_softmax_with_no_hessian_over_devices(name):
    (way, place), (X, y) = ROW_WAYS[name], heavy_tails(0)
    data, grid = (X, np.float32(y), np.ones(len(y), "f4")), np.float32([1e-4, 1e-2])
    run = jax.jit(with_gradients(functools.partial(way, n_classes=10)))
    gradients, fits = jax.device_get(run(*place(data), grid))
    assert fits.converged.all()
    with jax.enable_x64(True):
        table, grid = np.float64(X), np.float64(grid)
        ends = [lgx.fit(table, y, l2=l2, n_classes=10) for l2 in np.r_[grid * 1.001, grid / 1.001]]
        up, down = np.reshape([(end.model.weights**2).sum() + end.loss for end in ends], (2, 2))
    np.testing.assert_allclose(gradients[3], (up - down) / (0.002 * grid), rtol=2e-3)


def test_a_gradient_taken_inside_shard_map():
    local = jax.shard_map(
        with_gradients(functools.partial(sweep, axis_name="i")),
        mesh=mesh(),
        in_specs=(jax.P("i"),) * 3 + (jax.P(),),
        out_specs=((jax.P("i"),) * 3 + (jax.P(),), jax.P()),
    )
    assert_close(jax.jit(local)(*shard(rows()), GRID)[0], single_device_gradients(), 2e-3)


@pytest.mark.slow
def test_a_gradient_taken_inside_pmap_is_averaged_like_any_other():
    def score(parameters, X, y, weight, **options):
        fit = lgx.fit(
            X * parameters[None, :5], y, l2=parameters[5], sample_weight=weight, **options
        )
        return (fit.model.weights**2).sum()

    def local(*arguments):
        return jax.lax.pmean(jax.grad(score)(*arguments, axis_name="i"), "i")

    parameters, shards = np.full(6, 0.5), (a.reshape(4, -1, *a.shape[1:]) for a in rows())
    gradient = jax.pmap(local, "i", in_axes=(None, 0, 0, 0))(parameters, *shards)
    assert_close(gradient[0], jax.jit(jax.grad(score))(parameters, *rows()), 2e-3)


@pytest.mark.parametrize("way", ["pmap", "shard_map", "explicit"])
@pytest.mark.slow
def test_a_grid_over_devices(way, capsys):
    # With so many rows, the lanes on a device form their Hessians in turn.
    data, grid = rows(4000), np.logspace(-4, 0, 8, dtype="f4").reshape(4, 2)
    grid[::2, 0] = 0
    local = functools.partial(sweep, *data, progress=way != "explicit")
    if way == "pmap":
        fits = jax.pmap(local)(grid)
    elif way == "shard_map":
        mapped = jax.shard_map(local, mesh=mesh(), in_specs=jax.P("i"), out_specs=jax.P("i"))
        fits = jax.jit(mapped)(shard(grid := grid.ravel()))
    else:
        fits = jax.jit(local)(shard(grid := grid.ravel()))
    assert_optimal(fits, *data, grid)
    jax.effects_barrier()
    assert capsys.readouterr().err.count("\n") == (way != "explicit")


@pytest.mark.slow
@pytest.mark.thorough
def test_rows_and_grid_on_two_axes():
    (X, y), grid = synthetic(), np.logspace(-2, 0, 4)
    two = make_mesh((2, 2), ("rows", "grid"), axis_types=(AxisType.Auto,) * 2)

    def on_devices(**options):
        def local(X, y, grid):
            return sweep(X, y, None, grid, axis_name="rows", **options)

        specs = jax.P("rows"), jax.P("rows"), jax.P("grid")
        return jax.shard_map(local, mesh=two, in_specs=specs, out_specs=jax.P("grid"))

    def gradient(way):
        return jax.jit(jax.grad(lambda *a: way(*a).model.weights.sum(), (0, 1, 2)))(X, y, grid)

    assert_close(gradient(on_devices()), gradient(lambda X, y, g: sweep(X, y, None, g)), 1e-3)
    with pytest.raises(TypeError, match=r"Use logitax\.LBFGS"):
        jax.eval_shape(on_devices(solver=optax.lbfgs()), X, y, grid)


@pytest.mark.slow
def test_an_optax_line_search_and_validation_over_sharded_rows():
    def local(X, y):
        stopping = lgx.Validation(X, y, patience=100)
        return lgx.fit(X, y, axis_name="i", solver=optax.lbfgs(), early_stopping=stopping)

    X, y = synthetic()
    mapped = jax.shard_map(local, mesh=mesh(), in_specs=jax.P("i"), out_specs=jax.P())
    assert reference.gap(jax.jit(mapped)(*shard((X, y))), X, y) < 1e-6


@pytest.mark.parametrize("name", ["shard_map", "explicit", "auto"])
@pytest.mark.slow
def test_what_devices_exchange_does_not_grow_with_the_rows(name):
    (way, place), data = ROW_WAYS[name], rows(40_000)
    compiled = jax.jit(way).lower(*place(data), GRID).compile()
    exchanges = re.findall(r"= (.*) (all-\w+|collective-\w+)[\w-]*\(", compiled.as_text())
    assert exchanges
    for shapes, _ in exchanges:
        for shape in re.findall(r"\[([\d,]+)\]", shapes):
            assert np.prod(json.loads(f"[{shape}]")) <= len(GRID) * 6 * 6
    assert_optimal(compiled(*place(data), GRID), *data)


def test_plain_calls_on_sharded_arrays():
    X, y, _ = data = rows()
    X_sharded, y_sharded, weight_sharded = shard(data)
    result = lgx.fit(X_sharded, y_sharded, sample_weight=weight_sharded)
    assert reference.gap(result, X[:180], y[:180]) < 1e-6
    model = jax.device_get(result.model)
    assert (np.asarray(lgx.predict(result.model, X_sharded)) == lgx.predict(model, X)).all()
    slope = jax.jit(jax.grad(lgx.loss))
    gradient = slope(model, X_sharded, y_sharded, l2=1, sample_weight=weight_sharded)
    assert_close(gradient.weights[:2], model.weights[:2], 1e-2)
    with pytest.raises(ValueError, match="NaN at row 180"):
        lgx.fit(X_sharded, y_sharded, sample_weight=jnp.ones_like(weight_sharded))


@pytest.mark.slow
def test_two_processes_fit_one_model():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("one_of_two_hosts.py"), address]
    hosts = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        outputs = [host.communicate(timeout=180)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for output in outputs:
        weights = np.array(json.loads(output.splitlines()[-1]))
        assert_close(weights, reference.optimum(*synthetic(), l2=0.01).weights, 1e-4)


def test_a_loss_and_clusters_trace_under_an_explicit_mesh():
    mesh = make_mesh((4,), ("rows",), axis_types=(AxisType.Explicit,))
    arrays = jax.device_put((*synthetic(), np.arange(200) % 7), NamedSharding(mesh, jax.P("rows")))

    def errors(X, y, clusters):
        options = dict(l2=0.1, loss_fn=optax.sigmoid_binary_cross_entropy)
        model = lgx.fit(X, y, **options).model
        return lgx.covariance(model, X, y, kind="robust", clusters=clusters, **options)

    with jax.set_mesh(mesh):
        assert jax.eval_shape(errors, *arrays).shape == (6, 6)


@pytest.mark.slow
@pytest.mark.parametrize("split", ["rows", thorough("strengths")])
@pytest.mark.parametrize(
    "options",
    [
        lambda s: dict(penalty=lgx.Prior(s)),
        thorough(lambda s: dict(penalty=lgx.GroupLasso(s, [0, 0, 1, 1, 2]))),
        thorough(lambda s: dict(l1=s * np.float32([[1] * 5, [0.5] * 5, [0.7] * 5]) / 4)),
    ],
)
def test_a_gradient_through_a_softmaxs_penalty_under_shard_map(options, split):
    (X, y), strengths = synthetic(k=3), np.float32([0.01, 0.02, 0.03, 0.04])
    axis_name, of_rows = ("i", jax.P("i")) if split == "rows" else (None, jax.P())
    of_strengths = jax.P() if split == "rows" else jax.P("i")

    def weights(strengths, X, y, axis_name=axis_name):
        fit = functools.partial(lgx.fit, X, y, n_classes=3, axis_name=axis_name)
        return jax.vmap(lambda s: fit(**options(s)).model.weights[0, 0])(strengths)

    def gradient(function):
        return jax.jit(jax.grad(lambda s: function(s, X, y).sum()))(strengths)

    auto = make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
    specs = dict(in_specs=(of_strengths, of_rows, of_rows), out_specs=of_strengths)
    expected = gradient(functools.partial(weights, axis_name=None))
    assert_close(gradient(jax.shard_map(weights, mesh=auto, **specs)), expected, 1e-3)
