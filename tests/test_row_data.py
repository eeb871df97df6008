"""A row's own data follow it. An offset is such data, and has a fit of its own to compare with."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, fit_quietly, make_mesh, synthetic

import logitax as lgx


def shifted(logits, labels, data):
    logits += jnp.where(data["sign"] > 0, data["size"], -data["size"])
    if logits.ndim == 2:
        return optax.softmax_cross_entropy(logits, labels)
    return labels * jax.nn.softplus(-logits) + (1 - labels) * jax.nn.softplus(logits)


def problem(n, k=None):
    (X, y), offset = synthetic(n, k=k), np.random.default_rng(1).normal(size=(n, k) if k else n)
    return X, y, offset, dict(sign=(offset > 0) * 1, size=abs(offset))


def test_through_padding_and_rows_of_no_weight():
    X, y, offset, data = problem(200)
    weight = np.arange(200) % 5 > 0
    data["size"][0] = np.nan
    found = lgx.fit(X, y, sample_weight=weight, loss_fn=shifted, row_data=data)
    assert_close(found.model, lgx.fit(X, y, sample_weight=weight, offset=offset).model, 1e-3)
    options = dict(loss_fn=shifted, row_data=data)
    assert_close(lgx.loss(found.model, X, y, sample_weight=weight, **options), found.loss, 1e-5)
    for message, changed in {
        "`row_data` holds NaN at row 0": options,
        r"row_data\['sign'\]` must have a leading axis of 200": options
        | dict(row_data=dict(sign=y[1:])),
        "is for a `loss_fn": dict(row_data=data),
        "survive in float32": options | dict(row_data=1.7e9 + np.arange(200) / 4),
    }.items():
        with pytest.raises(ValueError, match=message):
            lgx.fit(X, y, **changed)
    with pytest.raises((TypeError, ValueError), match="each row as `row_data`"):
        lgx.fit(X, y, loss_fn=lambda z, y: (z + offset - y) ** 2)


@pytest.mark.slow
def test_through_blocks_and_shards_with_its_gradient():
    X, y, offset, data = problem(20_004, 3)
    mesh = make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = jax.device_put((X, y, data), jax.NamedSharding(mesh, jax.P("rows")))

    def first(X, y, **options):
        return lgx.fit(X, y, l2=0.01, n_classes=3, **options).model.weights[0, 0]

    def by_data(X, y, data):
        return jax.value_and_grad(
            lambda size: first(X, y, loss_fn=shifted, row_data=data | dict(size=size))
        )(data["size"])

    value, slope = jax.jit(jax.value_and_grad(lambda offset: first(X, y, offset=offset)))(offset)
    assert_close(jax.jit(by_data)(*rows), (value, slope * np.sign(offset)), 2e-3)


@pytest.mark.slow
@pytest.mark.thorough
def test_through_folds_held_out_rows_and_a_sandwich():
    X, y, offset, data = problem(200)

    def analyse(held_out, **options):
        cv = lgx.cross_validate(X, y, [1.0, 0.01, 1e-9], folds=2, **options)
        table = lgx.summary(cv.fit.model, X, y, l2=cv.best_lambda, kind="robust", **options)
        rule, solver = lgx.Validation(X, 1 - y, patience=1, **held_out), lgx.GradientDescent(0.1)
        return (
            cv.scores,
            table.standard_error,
            fit_quietly(X, y, early_stopping=rule, solver=solver, **options).loss,
        )

    found = analyse(dict(row_data=data), loss_fn=shifted, row_data=data)
    assert_close(found, analyse(dict(offset=offset), offset=offset), 1e-3)
