"""Data as users have it, their mistakes, and the small API around `fit`."""

import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import reference
import scipy.sparse
from scipy.special import expit, softmax
from support import assert_close, replaced, synthetic

import logitax as lgx

X, y = synthetic()
X = np.round(8 * X)
MODEL = lgx.LogisticRegression(np.linspace(-0.2, 0.3, 5), 0.25)
FORMS = {
    "lists": (X.tolist(), y.astype(int).tolist()),
    "jax": (jnp.asarray(X), jnp.asarray(y, bool)),
    "int8": (X.astype(np.int8), y.astype(np.uint8)),
    "float16": (X.astype(np.float16), y[:, None]),
    "bfloat16": (jnp.asarray(X, jnp.bfloat16), y),
    "fortran": (np.asfortranarray(X), y),
    "big_endian": (X.astype(">f4"), y.astype(">i4")),
    "objects": (X.astype(object), y.astype(object)),
    "frame": (pd.DataFrame(X).astype({0: int, 1: "Int64", 2: "Float32"}), pd.Series(y == 1)),
    "frame_with_attribute_names": (pd.DataFrame(X, columns=["dtype", *"abcd"]), y),
    "label_frame": (pd.DataFrame(X, dtype="float32"), pd.DataFrame(y, dtype="boolean")),
    "categorical_labels": (X, pd.Series(y, dtype="category")),
}


def test_a_model_takes_big_endian_weights():
    assert (lgx.LogisticRegression(np.arange(3, dtype=">f4"), 0).weights == np.arange(3.0)).all()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_the_same_fit(form):
    result = lgx.fit(*FORMS[form], l2=0.01)
    assert result.model.weights.dtype == np.float32
    assert eqx.tree_equal(*map(jax.tree.leaves, (result, lgx.fit(X, y, l2=0.01))))
    assert_close(lgx.logits(MODEL, FORMS[form][0]), lgx.logits(MODEL, X), 0)


def test_integers_beyond_int32_do_not_wrap():
    large = (X * 10**9).astype(np.int64)
    assert reference.gap(lgx.fit(large, y), large, y) < 1e-6


def test_a_column_lost_to_float32_is_refused():
    for form in np.asarray, scipy.sparse.csr_array:
        with pytest.raises(ValueError, match=r"Column 2 .* Subtract its mean"):
            lgx.fit(form(replaced(X, np.s_[:, 2], 1.7e9 + X[:, 2])), y)


def test_float32_data_stay_float32_in_64_bit_mode(float64):
    result = lgx.fit(
        np.float32(X), y, l2=np.float64(0.1), solver=optax.adam(0.1), tol=1e-5, history=True
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(result)} == {"float32", "int32"}


@pytest.mark.slow
def test_the_evidence_of_float32_data_is_float32_in_64_bit_mode(float64):
    model = lgx.fit(np.float32(X), y, l2=0.1).model
    assert lgx.log_evidence(model, np.float32(X), y, l2=0.1).dtype == np.float32


def test_a_zero_weight_removes_its_row_whatever_it_holds():
    weight = replaced(np.ones(200), np.s_[:120], 0)
    small = X / 100
    junk = replaced(replaced(small, np.s_[:100], 3e38), np.s_[100:120], np.nan)
    labels = replaced(y, np.s_[:120], np.nan)
    result = lgx.fit(junk, labels, sample_weight=weight)
    assert reference.gap(result, small[120:], y[120:]) < 1e-6
    value, gradient = jax.value_and_grad(lgx.loss)(MODEL, junk, labels, sample_weight=weight)
    assert_close((value, gradient), jax.value_and_grad(lgx.loss)(MODEL, small[120:], y[120:]), 1e-5)


MISTAKES = [
    (dict(X=y, y=X), "swapped"),
    (dict(y=y[:-1]), r"`y` must have shape \(200,\)"),
    (dict(y=np.eye(2)[y.astype(int)]), "n_classes.*vmap"),
    (dict(y=y * 2), "label 2 .*`n_classes`"),
    (dict(y=replaced(y, 7, np.nan)), "NaN at row 7"),
    (dict(X=replaced(X, (4, 2), 1e39)), "too large .* row 4, column 2"),
    (dict(X=pd.DataFrame(X).assign(town="x").rename(columns={"town": 9})), "Column 9 of `X`"),
    (dict(X=pd.DataFrame(X).assign(day=pd.Timestamp(0))), "Column 'day' of `X`"),
    (dict(X=pd.DataFrame(replaced(X, (5, 1), np.nan), dtype="Int64")), "NaN at row 5, column '1'"),
    (dict(X=pd.DataFrame(replaced(X, (5, 1), np.nan)).add_prefix("age")), "column 'age1'"),
    (dict(X=np.ma.masked_equal(X, X[0, 0])), "NaN at row 0, column 0"),
    (dict(X=[[1, 2], [3]]), "`X` is not a rectangular"),
    (dict(X=X * 1j), "real numbers"),
    (dict(X=None), "`X` must be an array"),
    (dict(l2=[0.1, 0.2]), "`l2` must be a scalar .*vmap"),
    (dict(l2=np.ones(5), penalize_bias=True), "scalar `l2`"),
    (dict(use_bias=False, penalize_bias=True), "needs a bias"),
    (dict(sample_weight=np.ones(3)), "`sample_weight` must have shape"),
    (dict(offset=np.ones(3)), "`offset` must have"),
    (dict(solver="lbfgs"), "`solver` must be"),
    (dict(solver=lgx.Newton), "`solver` must be"),
    (dict(solver=lgx.LBFGS(), l1=0.1), "LBFGS solver cannot handle `l1`"),
    (dict(solver=lgx.GradientDescent([1, 2])), "`learning_rate` must be a scalar"),
    (dict(solver=optax.lookahead(optax.sgd(0.1), 5, 0.5)), "pass the optimiser that it wraps"),
    (dict(solver=optax.contrib.sam(optax.sgd(1), optax.sgd(1), opaque_mode=True)), "`sam`"),
    (dict(early_stopping=True), "`early_stopping` must be"),
    (dict(max_steps=-1), "`max_steps` must be at least 0"),
    (dict(max_steps=1e3), "`max_steps` must be a Python int"),
    (dict(n_classes=1), "`n_classes` must be at least 2"),
    (dict(init=np.zeros(5)), "`init` must be a LogisticRegression"),
    (dict(init=lgx.LogisticRegression.zeros(4)), "`init` has weights of shape"),
    (dict(init=MODEL, use_bias=False), "`init` has a bias"),
    (dict(init=lgx.LogisticRegression(np.zeros(5), np.nan)), "`init` holds NaN"),
    (dict(X=np.zeros((200, 9000)), solver=lgx.Newton()), "limit is 8,192.*default solver"),
    (dict(X=np.zeros((200, 9000)), solver=lgx.BFGS()), "limit is 8,192.*default solver"),
]


@pytest.mark.parametrize(("arguments", "message"), MISTAKES, ids=[m for _, m in MISTAKES])
def test_a_mistake_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lgx.fit(**(dict(X=X, y=y) | arguments))


def test_predictions_and_loss_match_numpy():
    offset, weight = np.linspace(-1, 1, 200), np.arange(200) % 3
    z = X @ np.asarray(MODEL.weights) + 0.25 + offset
    assert_close(lgx.logits(MODEL, X, offset=offset), z, 1e-6)
    assert_close(lgx.predict_proba(MODEL, X, offset=offset), expit(z), 1e-6)
    np.testing.assert_array_equal(lgx.predict(MODEL, X, offset=offset), z >= 0)
    assert_close(jax.vmap(MODEL)(X), z - offset, 1e-6)
    options = dict(l2=0.3, l1=0.2, sample_weight=weight, offset=offset, penalize_bias=True)
    assert_close(
        lgx.loss(MODEL, X, y, **options), reference.objective(MODEL, X, y, **options), 1e-6
    )
    assert lgx.predict(lgx.LogisticRegression.zeros(5), X[0]) == 1


def test_softmax_predictions_take_any_leading_shape():
    model = lgx.SoftmaxRegression(np.arange(15).reshape(3, 5) % 4 / 10, [1, 0, -1])
    cube = X.reshape(10, 20, 5)
    z = cube @ np.asarray(model.weights).T + [1, 0, -1]
    assert_close(lgx.predict_proba(model, cube), softmax(z, axis=-1), 1e-5)
    assert (lgx.predict(model, cube) == lgx.logits(model, cube).argmax(-1)).all()
    assert_close(model(X[0]), z[0, 0], 1e-6)


def test_the_loss_is_exact_at_huge_logits_and_smooth_at_zero():
    assert lgx.loss(lgx.LogisticRegression([1e4], None), [[1.0]], [0]) == 1e4
    hessian = jax.hessian(lambda w: lgx.loss(lgx.LogisticRegression(w, None), [[1.0]], [1]))
    assert hessian(jnp.zeros(1)) == 0.25


def test_missing_values_never_become_a_class():
    holed = replaced(X, (3, 0), np.nan)
    with pytest.raises(ValueError, match="Row 3 has no class"):
        lgx.predict(MODEL, holed)
    with pytest.raises(ValueError, match="NaN at row 3"):
        lgx.loss(MODEL, holed, y)
    assert jax.jit(lgx.predict)(MODEL, holed)[3] == -1
    assert np.isnan(jax.jit(lgx.loss)(MODEL, holed, y))


def test_a_stack_of_results():
    stack = jax.vmap(lambda l2: lgx.fit(X, y, l2=l2))(jnp.array([0.1, 1.0, -1.0]))
    assert "2 CONVERGED, 1 INVALID_INPUT" in repr(stack)
    assert "status=CONVERGED" in repr(stack[0])
    assert [lgx.Status(lane.status).name[0] for lane in stack] == ["C", "C", "I"]
    stack[:2].raise_for_status()
    with pytest.raises(RuntimeError, match=r"1 of 3 fits, the first at index \[2\]"):
        stack.raise_for_status()
    assert eqx.tree_equal(stack[..., 0], stack[0])
    with pytest.raises(IndexError):
        stack[3]
    with pytest.raises(ValueError, match=r"stack of models.*vmap"):
        lgx.predict_proba(stack.model, X)
    with pytest.raises(TypeError, match=r"Pass its `\.model`"):
        lgx.predict_proba(stack[0], X)


def test_importing_changes_no_setting_and_loads_no_extra():
    code = (
        "import sys, jax; before = dict(jax.config.values); import logitax;"
        "assert all(jax.config.values[name] == value for name, value in before.items());"
        "assert not {'pandas', 'sklearn', 'matplotlib', 'tqdm'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_a_variable_that_wraps_a_tracer_is_an_array():
    class Variable(eqx.Module):  # As Flax NNX has them.
        value: jax.Array

        def __jax_array__(self):
            return self.value

    slope = jax.grad(lambda l2: lgx.loss(MODEL, X, y, l2=Variable(l2)))(0.1)
    assert_close(slope, (MODEL.weights**2).sum() / 2, 1e-6)
