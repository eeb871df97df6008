"""What users saved must open in every later release. Never regenerate the files in saved/."""

import importlib.metadata
import inspect
import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pytest

import logitax as lgx

SAVED = Path(__file__).with_name("saved")


RELEASES = pytest.mark.parametrize("folder", [SAVED, SAVED / "0.2.0"], ids=["first", "0.2.0"])


@RELEASES
def test_saved_models_open(folder):
    binary = eqx.tree_deserialise_leaves(folder / "binary.eqx", lgx.LogisticRegression.zeros(2))
    assert (binary.weights.tolist(), binary.bias) == ([1.5, -2], 0.25)
    softmax = eqx.tree_deserialise_leaves(folder / "softmax.eqx", lgx.SoftmaxRegression.zeros(2, 3))
    assert softmax.weights.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert softmax.bias.tolist() == [1, 0, -1]


@pytest.mark.parametrize("load", [joblib.load, lambda path: pickle.loads(path.read_bytes())])
@RELEASES
def test_saved_estimators_open(load, folder):
    saved = load(folder / "estimators.pickle")
    for estimator, probabilities in zip(saved["estimators"], saved["probabilities"], strict=True):
        np.testing.assert_allclose(estimator.predict_proba(saved["X"]), probabilities, rtol=1e-12)
        assert estimator.model_.weights.shape == estimator.param.shape
        assert estimator.losses.shape[-1] == estimator.n_iter_.max() + 1
    assert saved["estimators"][0].solver == lgx.Newton()


def test_a_saved_cross_validated_estimator_and_penalties_open():
    saved = pickle.loads((SAVED / "0.2.0" / "additions.pickle").read_bytes())
    np.testing.assert_allclose(saved["estimator"].predict_proba(saved["X"]), saved["probabilities"])
    assert saved["estimator"].lmbd_ in saved["estimator"].lmbds_
    penalties = lgx.Bounds(0, [1, 2]), lgx.GroupLasso(0.5, ["a", "a"]), lgx.Quadratic(2, [1, 0])
    assert eqx.tree_equal(saved["penalties"], penalties)


def test_saved_results_open():
    saved = pickle.loads((SAVED / "0.2.0" / "results.pickle").read_bytes())
    table, X = saved["summary"], saved["X"]
    assert saved["fit"].converged and saved["path"].fits.converged.all()
    assert saved["cross_validation"].best_lambda == 1 and saved["validation"].patience == 10
    assert str(jax.tree.map(jnp.asarray, table)) == str(table)
    np.testing.assert_allclose(
        lgx.summary(saved["fit"].model, X, saved["y"]).standard_error, table.standard_error, 1e-4
    )
    with pytest.raises(ValueError, match="Call `summary` again"):
        lgx.predict_interval(saved["fit"].model, table, X)
    exported = jax.export.deserialize(
        bytearray((SAVED / "0.2.0" / "summary.jaxexport").read_bytes())
    )
    assert str(exported.call(jax.device_put(table, jax.devices("cpu")[0]))) == str(table)


def test_files_of_format_3_open():
    model = lgx.load(SAVED / "0.3.0" / "binary.npz")
    assert (model.weights.tolist(), model.bias) == ([1.5, -2], 0.25)
    assert model.encoder.names == ("age", "town[b]")
    assert pickle.loads((SAVED / "0.3.0" / "model.pickle").read_bytes()).encoder == model.encoder
    stack = lgx.load(SAVED / "0.3.0" / "stack.npz")
    assert stack.weights.shape == (2, 3, 2) and stack.weights.dtype == jnp.bfloat16
    assert stack.bias is None and stack.encoder is None


CLASSES = [value for name in lgx.__all__ if isinstance(value := getattr(lgx, name), type)]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_names_no_private_module(protocol):
    things = [lgx.LogisticRegression.zeros(2), lgx.GradientDescent(1), lgx.Status.STALLED, *CLASSES]
    assert b"logitax.sklearn." not in pickle.dumps(lgx.sklearn.LogisticClassifierCV(), protocol)
    data = pickle.dumps(things, protocol)
    assert b"logitax._" not in data
    assert eqx.tree_equal(pickle.loads(data), things)


def test_the_source_of_every_public_class_can_be_read():
    for cls in CLASSES:
        assert inspect.getsource(cls).startswith((f"class {cls.__name__}(", "class Encoder:"))
    assert lgx.__version__ == importlib.metadata.version("logitax")
