"""Calls share their compiled programs, padding never shows, and Ctrl-C is heard."""

import itertools
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from support import assert_close, fit_quietly, replaced, synthetic

import logitax as lgx
from logitax._core import stages
from logitax.sklearn import LogisticClassifier

X, y = synthetic(300, 12)


def test_variations_on_a_call_compile_nothing(compilations):
    model = lgx.fit(X, y, l2=0.1).model
    compilations.clear()
    lgx.fit(X[:250, :7], y[:250], l2=0.1)
    for more in dict(sample_weight=1 + y), dict(max_steps=200), dict(init=model), dict(tol=1e-5):
        lgx.fit(X, y, l2=0.1, **more)
    assert not compilations


@pytest.mark.slow
def test_other_calls_on_a_table_share_the_survey_of_its_fit():
    def listen(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    compiled = []
    jax.clear_caches()
    stages._compiled.clear()
    jax.monitoring.register_event_duration_secs_listener(listen)
    lgx.summary(lgx.fit(X, y, l2=0.1).model, X, y, l2=0.1)
    jax.vmap(lambda l2: lgx.fit(X, y, l2=l2))(jnp.array([0.1, 1.0]))
    lgx.fit_path(X, y, 5, l1_ratio=1.0)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert sum("_survey" in name for name in compiled) == 1


@pytest.mark.slow
def test_few_of_many_tables_compile(compilations):
    rng, compiled = np.random.default_rng(0), 0
    for seed in range(100):
        compilations.clear()
        lgx.fit(*synthetic(rng.integers(200, 2001), rng.integers(3, 41), seed=seed), l2=0.01)
        compiled += bool(compilations)
    assert compiled <= 8


def test_sparse_folds_and_epochs_share_a_program(compilations):
    sparse = scipy.sparse.csr_array(X * (X > 1))
    for row in range(4):
        compilations.clear()
        kept = np.arange(300) != row
        estimator = LogisticClassifier(epochs=100 + row).fit(sparse[kept], y[kept])
        assert estimator.coef_.shape == (1, 12)
        assert not (row and compilations)


@pytest.mark.slow
def test_max_steps_is_traced_unless_it_sizes_a_history():
    def limited(steps, **options):
        return lgx.fit(X, y, l2=0.1, max_steps=steps, **options)

    fits = jax.vmap(limited)(jnp.array([0, 2, 100, -1]))
    names = [lgx.Status(code).name for code in fits.status]
    assert names == ["MAX_STEPS", "MAX_STEPS", "CONVERGED", "INVALID_INPUT"]
    assert fits.steps[:2].tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"`max_steps`.*fixes a shape"):
        jax.jit(lambda steps: limited(steps, history=True))(5)
    assert fit_quietly(X, y, max_steps=7, history=True).history.shape == (8,)


@pytest.mark.parametrize("l1_ratio", [None, 1.0])
@pytest.mark.slow
def test_padding_shows_in_no_grid_fold_or_result(l1_ratio):
    """Arrays placed on a device are not padded. The padded columns outnumber the 28 rows."""
    options = dict(l1_ratio=l1_ratio, folds=3, key=jax.random.key(0))
    padded = lgx.cross_validate(X[:28, :5], y[:28], 6, **options)
    exact = lgx.cross_validate(jax.device_put(X[:28, :5], jax.devices()[0]), y[:28], 6, **options)
    assert jax.tree.map(jnp.shape, padded) == jax.tree.map(jnp.shape, exact)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(padded))
    assert_close(padded.lambdas, exact.lambdas, 1e-5)
    assert_close((padded.scores, padded.fit.loss), (exact.scores, exact.fit.loss), 2e-3)


@pytest.mark.slow
def test_padding_shows_in_no_score_or_message():
    def score(model, X, y, sample_weight):
        assert (model.weights.shape, X.shape, y.shape) == ((12,), (300, 12), (300,))
        return lgx.loss(model, X, y, sample_weight=sample_weight)

    assert lgx.cross_validate(X, y, 6, score=score).fit.model.weights.shape == (12,)
    with pytest.raises(ValueError, match="NaN at row 299, column 11"):
        lgx.fit(replaced(X, (299, 11), np.nan), y)
    assert not lgx.summary(lgx.fit(X, y).model, X, y).penalised


@pytest.mark.slow
def test_a_call_means_the_same_inside_jit():
    for k, l1 in itertools.product([None, 3], [None, 0.01]):
        data = synthetic(300, 12, k)
        plain = lgx.fit(*data, l2=0.01, l1=l1, n_classes=k)
        jitted = jax.jit(lgx.fit, static_argnames="n_classes")(*data, l2=0.01, l1=l1, n_classes=k)
        assert plain.status == jitted.status
        assert_close(plain.model.weights, jitted.model.weights, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("strength", [dict(l2=0.01), dict(l1=0.01)], ids=str)
def test_a_known_penalty_ends_a_fit_on_one_class_as_a_traced_one_does(strength):
    known = jax.jit(lambda y: lgx.fit(X, y, **strength))(0 * y)
    traced = jax.jit(lgx.fit)(X, 0 * y, **strength)
    assert known.status == traced.status == lgx.Status.SEPARATED
    assert known.steps == traced.steps
    assert_close(known.model.bias, traced.model.bias, 1e-6)


def test_a_signal_stops_a_fit_that_would_take_hours():
    options = dict(solver=lgx.GradientDescent(1e-3), tol=0.0, l2=0.0)
    separable = X[:, 0] > 0
    fit_quietly(X, separable, **options, max_steps=1)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            lgx.fit(X, separable, **options, max_steps=10**9)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert lgx.fit(X, y, l2=0.1).converged
