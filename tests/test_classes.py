"""Softmax with classes that have no weight, or that an offset masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import support
from sklearn.datasets import load_digits
from support import assert_close, fit_quietly, replaced, synthetic

import logitax as lgx

OPTIMISED = True
X, y = synthetic(k=3)
GAPPED = np.array([0, 2, 3])[y]  # Class 1 of 4 is absent.


@pytest.mark.slow
def test_digits_without_a_class():
    X, y = load_digits(return_X_y=True)
    X, kept = X / 16, y != 4
    with pytest.warns(lgx.ConvergenceWarning, match="SEPARATED.*class"):
        result = lgx.fit(X, y, l2=0.01, n_classes=10, sample_weight=kept)
    truth = support.peer(0.01, kept.sum()).fit(X[kept], y[kept]).predict_proba(X)
    assert_close(lgx.predict_proba(result.model, X), np.insert(truth, 4, 0, axis=1), 1e-3)


@pytest.mark.parametrize(
    ("options", "location"),
    [
        (dict(l2=0.0), 300),
        (dict(l1=0.02), 3000),
        (dict(l2=0.1, solver=lgx.GradientDescent(0.5), init=True), 0),
    ],
    ids=["unpenalised", "lasso", "descent"],
)
def test_present_classes_get_their_own_fit(options, location):
    def fit(labels, k):
        start = lgx.SoftmaxRegression(np.ones((k, 5)), np.ones(k))
        init = dict(init=start) if "init" in options else {}
        return jax.device_get(fit_quietly(X + location, labels, n_classes=k, **options | init))

    own, result = fit(y, 3), fit(GAPPED, 4)
    assert own.converged and result.status == lgx.Status.SEPARATED
    assert_close(np.delete(result.model.weights, 1, 0), own.model.weights, 2e-3)
    assert_close(np.delete(result.model.bias, 1), own.model.bias, 2e-3)
    assert_close(result.loss, own.loss, 1e-6)
    assert lgx.predict_proba(result.model, X + location)[:, 1].max() < 1e-15


@pytest.mark.slow
@pytest.mark.thorough
def test_episodes_with_fewer_ways_keep_their_derivatives():
    def held_out(X, labels, k):
        result = lgx.fit(X[:30], labels[:30], l2=0.1, n_classes=k)
        return lgx.loss(result.model, X[30:], labels[30:]) + result.loss

    gradient = jax.jit(jax.vmap(jax.grad(held_out), (None, 0, None)), static_argnums=2)
    three_ways, one_way = gradient(X, np.stack([GAPPED, 0 * y]), 4)
    assert_close(three_ways, gradient(X, y[None], 3)[0], 1e-3)
    assert not one_way[:30].any()


def test_a_fold_that_lacks_a_class_is_scored_on_the_others():
    labels, folds, grid = replaced(y, 0, 3), np.arange(200) % 4, [1, 0.02, 1e-6]
    with pytest.warns(lgx.ConvergenceWarning, match="fold 0 lack a class"):
        cv = lgx.cross_validate(X, labels, grid, folds=folds, n_classes=4)
    assert cv.fit.converged
    assert np.asarray(cv.status).tolist() == [[lgx.Status.SEPARATED] * 3] + [[0] * 3] * 3
    peer = support.peer(0.02, 150).fit(X[folds > 0], y[folds > 0])
    score = reference.objective(reference.Fit(peer.coef_, peer.intercept_), X[4::4], y[4::4])
    assert_close(cv.scores[0, 1], score, 1e-4)


def test_an_offset_masks_classes():
    masked = (np.arange(3) != y[:, None]) & (np.random.default_rng(0).random((200, 3)) < 0.3)
    gentle = np.where(masked, -50.0, 0)
    for low in -1e4, -1e9, np.finfo("f4").min, -np.inf:
        offset = np.where(masked, low, 0)
        result = lgx.fit(X, y, n_classes=3, l2=0.01, offset=offset)
        assert max(reference.kkt_violation(result.model, X, y, 0, 0.01, offset=gentle)) < 4e-5
        value, slope = jax.value_and_grad(lgx.loss)(result.model, X, y, l2=0.01, offset=offset)
        assert_close(value, reference.objective(result.model, X, y, 0.01, offset=gentle), 1e-6)
        assert jnp.abs(slope.weights).max() < 4e-5
        assert not np.asarray(lgx.predict_proba(result.model, X, offset=offset))[masked].any()

    with pytest.raises(ValueError, match=r"masks the class .* row 7"):
        lgx.fit(X, y, n_classes=3, l2=0.01, offset=replaced(offset, (7, y[7]), -1e9))
    with pytest.raises(ValueError, match=r"`offset` holds inf.* row 7"):
        lgx.fit(X, y, n_classes=3, l2=0.01, offset=replaced(offset, (7, 0), np.inf))
    # With no row, and masked on all, a class takes no part. Open only to its own, it runs off.
    nowhere = np.tile([0, 0, -np.inf], (200, 1))
    assert lgx.fit(X, y % 2, n_classes=3, l2=0.01, offset=nowhere).converged
    with pytest.warns(lgx.ConvergenceWarning, match="SEPARATED"):
        lgx.fit(X, y, n_classes=3, l2=0.01, offset=replaced(nowhere, y == 2, 0))


def test_probabilities_computed_in_bfloat16_are_labels():
    z = jnp.asarray(3 * X[:, :3], jnp.bfloat16)
    exact = lgx.fit(X, jax.nn.softmax(z.astype(float)), n_classes=3, l2=0.01).model
    for labels in jax.nn.softmax(z), np.float32(jnp.exp(jax.nn.log_softmax(z))):
        assert_close(lgx.fit(X, labels, n_classes=3, l2=0.01).model.weights, exact.weights, 5e-3)
    with pytest.raises(ValueError, match=r"sums to 0\.99"):
        lgx.fit(X, np.full((200, 3), 0.33), n_classes=3, l2=0.01)


@pytest.mark.slow
def test_a_row_of_no_weight_whose_class_is_absent_hides_no_separation():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 2)), rng.integers(1, 4, 200)  # Rows of padding have class 0.
    X[:, 1] = (y == 1) & (X[:, 1] > 1)
    result = fit_quietly(X, y, n_classes=4, offset=np.tile([-np.inf, 0, 0, 0], (200, 1)))
    assert result.status == lgx.Status.SEPARATED


@pytest.mark.slow
def test_a_held_out_score_sees_no_absent_class():
    def stop(score):
        held_out = lgx.Validation(X[30:], GAPPED[30:], score=score)
        options = dict(n_classes=4, solver=lgx.GradientDescent(0.3), early_stopping=held_out)
        return lgx.fit(X[:30], GAPPED[:30], **options).steps

    assert stop(lambda model, X, y, weight: lgx.loss(model, X, y)) == stop(None)
