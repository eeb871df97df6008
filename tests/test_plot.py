"""The plots show the numbers that they are given."""

import jax.numpy as jnp
import numpy as np
import pytest

import logitax as lgx

LAMBDAS = jnp.array([1.0, 0.01, 0.1])
WEIGHTS = jnp.array([[0.0, 0, 0], [9, 9, 0], [2, -1, 0]])
STATUS = jnp.array([0, lgx.Status.SEPARATED, 0])
HISTORY = jnp.array([[3.0, 2, jnp.nan]] * 3)
FITS = lgx.FitResult(
    lgx.LogisticRegression(WEIGHTS, LAMBDAS), STATUS, STATUS, LAMBDAS, LAMBDAS, HISTORY
)


def test_history():
    ax = lgx.plot.history(FITS, label="_$a$")
    assert [line.get_ydata()[1] for line in ax.lines] == [2, 2, 2]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_$a$"]
    with pytest.raises(TypeError, match="takes a Path"):
        lgx.plot.path(FITS)


def test_a_path_sorts_its_grid_hides_failures_and_keeps_names_literal():
    ax = lgx.plot.path(lgx.Path(LAMBDAS, FITS), feature_names=["$\\bad$", "_b", "c"])
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$\\bad$", "_b"]
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), [np.nan, 2, 0])


def test_cross_validation_marks_failed_folds():
    scores, status = jnp.array([[1.0, 2, 3], [3, 4, 5]]), jnp.stack([STATUS, 0 * STATUS])
    cv = lgx.CrossValidation(LAMBDAS, scores, status, LAMBDAS[0], LAMBDAS[0], FITS[0])
    mean, failed, *_ = lgx.plot.cross_validation(cv).lines
    assert mean.get_ydata().tolist() == [3, 4, 2]
    assert failed.get_ydata().tolist() == [3]
