"""The estimator against scikit-learn's own checks and its own logistic regression."""

import pickle
import subprocess
import sys
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import support
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from support import assert_close, breast_cancer, synthetic, thorough

import logitax as lgx
from logitax.sklearn import LogisticClassifier, LogisticClassifierCV

X, y = synthetic()
WEIGHT = np.random.default_rng(0).uniform(0, 2, 200)


@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize(
    ("weight", "class_weight", "l1_ratio"),
    [
        (None, None, 0),
        (WEIGHT, None, 0),
        (WEIGHT, "balanced", 0),
        (None, {1: 3}, 0),
        (None, None, 0.5),
    ],
)
def test_it_matches_scikit_learn(k, weight, class_weight, l1_ratio):
    X, y = synthetic(k=k)
    total = 200 + 2 * (y == 1).sum() if class_weight == {1: 3} else 200
    total = total if weight is None else weight.sum()
    shared = dict(class_weight=class_weight, l1_ratio=l1_ratio)
    ours = LogisticClassifier(lmbd=0.05, **shared).fit(X, y, weight)
    if class_weight == "balanced":  # Older versions of the peer balance rows, not their weights.
        totals = np.bincount(y.astype(int), weight)
        class_weight = dict(enumerate(total / (len(totals) * totals)))
    peer = support.peer(0.05 * (1 - l1_ratio), total, 0.05 * l1_ratio, class_weight=class_weight)
    peer.fit(X, y, weight)
    assert ours.coef_.dtype == np.float64
    assert not jax.config.jax_enable_x64
    np.testing.assert_allclose(ours.coef_, peer.coef_, atol=1e-5)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-5)
    np.testing.assert_allclose(lgx.logits(ours.model_, X), peer.decision_function(X), atol=1e-4)


@pytest.mark.slow
def test_one_versus_rest_on_sparse_data_with_text_labels():
    X, y = synthetic(k=3)
    X, y = scipy.sparse.csc_array(X * (X > 0)), np.array(["c", "a", "b"])[y]
    peer = OneVsRestClassifier(LogisticRegression(C=0.5, solver="newton-cg", tol=1e-12)).fit(X, y)
    ours = LogisticClassifier(multi_class="ovr", warm_start=True).fit(X, y)
    np.testing.assert_allclose(ours.predict_proba(X), peer.predict_proba(X), atol=1e-6)
    assert (ours.predict(X) == peer.predict(X)).all()
    assert ours.n_iter_.shape == (3,)
    assert ours.n_iter_.min() > 3 > ours.fit(X, y).n_iter_.max()


def test_a_learning_rate_selects_the_gradient_descent_recipe(float64):
    ours = LogisticClassifier(lr=0.05).fit(X, y).fit(X, y)
    model, history = lgx.LogisticRegression(np.full(5, 1e-5), 1.0), []
    descend = jax.jit(jax.value_and_grad(lgx.loss))
    while len(history) < 23 or abs(history[-20] - history[-1]) >= 1e-5:
        value, slope = descend(model, X, y, l2=0.01)
        history.append(float(value))
        last, model = model, jax.tree.map(lambda a, g: a - 0.05 * g, model, slope)
    np.testing.assert_allclose(ours.losses, history, rtol=1e-12)
    np.testing.assert_allclose(np.r_[ours.param, ours.bias], np.r_[last.weights, last.bias])
    with pytest.raises(AttributeError):
        ours.param = 0


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["lmbd", "lr"])
@pytest.mark.slow
def test_a_search_compiles_once(compilations, name):
    LogisticClassifier(**{name: 0.3}).fit(X, y)
    compilations.clear()
    GridSearchCV(LogisticClassifier(), {name: [0.01, 0.1, 1]}, cv=3, error_score="raise").fit(X, y)
    assert not compilations


def test_it_works_inside_other_estimators():
    frame = pd.DataFrame(X, columns=list("abcde"))
    assert cross_val_score(LogisticClassifier(), frame, y, scoring="roc_auc").mean() > 0.75
    assert CalibratedClassifierCV(LogisticClassifier()).fit(frame, y).score(frame, y) > 0.7
    selector = SelectFromModel(LogisticClassifier(), max_features=2).fit(frame, y)
    assert selector.get_feature_names_out().tolist() == ["a", "b"]
    original = LogisticClassifier(None, 7, 0.2, 1e-3, solver=lgx.LBFGS(), class_weight={0: 2})
    assert clone(original).get_params() == original.get_params()


def test_feature_selection_keeps_every_feature_of_a_lasso():
    selector = SelectFromModel(LogisticClassifier(lmbd=0.003, l1_ratio=1.0)).fit(*breast_cancer())
    assert selector.get_support().sum() == np.count_nonzero(selector.estimator_.coef_) == 14


def test_a_fit_leaves_the_warning_filters_alone(monkeypatch):
    """They are the whole process's, so another thread would see a change, or keep it."""
    monkeypatch.setattr(warnings, "simplefilter", lambda *args, **_: filtered.append(args))
    filtered = []
    LogisticClassifier().fit(X, y)
    assert not [args for args in filtered if lgx.ConvergenceWarning in args]


def test_failures_are_named_in_its_own_terms():
    with pytest.warns(ConvergenceWarning, match="SEPARATED.*`lmbd > 0`"):
        LogisticClassifier(lmbd=0).fit(X, X[:, 0] > 0)
    for parameter in dict(lmbd=-1), dict(l1_ratio=2), dict(multi_class="auto"), dict(lr=np.nan):
        with pytest.raises(ValueError, match=next(iter(parameter))):
            LogisticClassifier(**parameter).fit(X, y)


@pytest.mark.parametrize("x64", [thorough(False), True])
@pytest.mark.slow
def test_a_pickle_predicts_the_same_in_another_process(x64):
    estimator = LogisticClassifier().fit(X, y)
    code = (
        f"import jax, pickle, sys; jax.config.update('jax_enable_x64', {x64});"
        "estimator, X = pickle.load(sys.stdin.buffer);"
        "pickle.dump(estimator.predict_proba(X), sys.stdout.buffer)"
    )
    data = pickle.dumps((estimator, X))
    output = subprocess.check_output([sys.executable, "-c", code], input=data, timeout=120)
    assert (pickle.loads(output) == estimator.predict_proba(X)).all()


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["average_precision", get_scorer("balanced_accuracy")])
def test_any_scorer_and_routed_groups_give_a_grid_searchs_scores(scoring):
    (X, y), grid, groups = synthetic(), [10.0, 0.1, 1e-3], np.arange(200) % 7
    y, options = (
        np.array(["no", "yes"])[y.astype(int)] if callable(scoring) else y,
        dict(cv=GroupKFold(3), scoring=scoring),
    )
    search = GridSearchCV(LogisticClassifier(), dict(lmbd=grid), **options).fit(X, y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        found = make_pipeline(LogisticClassifierCV(grid, **options)).fit(X, y, groups=groups)[-1]
    assert_close(-found.scores_.mean(0), search.cv_results_["mean_test_score"], 1e-3)
    assert found.lmbd_ == search.best_params_["lmbd"]


@pytest.mark.slow
def test_a_scorer_takes_a_fold_that_lacks_a_class_and_must_take_weights():
    X, y = synthetic()
    with pytest.warns(UserWarning, match="least populated"), pytest.warns(ConvergenceWarning):
        found = LogisticClassifierCV([0.1, 0.01], scoring="f1_macro").fit(X, np.r_[2, y[1:]])
    assert np.isfinite(found.scores_).all()
    with pytest.raises(ValueError, match="`scoring` is not finite"):
        LogisticClassifierCV([0.1, 0.01], scoring=lambda estimator, X, y: -np.inf).fit(X, y)
    unweighted = dict(scoring=lambda estimator, X, y: estimator.score(X, y))
    with pytest.raises(TypeError, match="must take a `sample_weight`"):
        LogisticClassifierCV([0.1], class_weight={0: 1, 1: 2}, **unweighted).fit(X, y)


def test_text_in_an_array_and_several_scorers_are_explained():
    rows, labels = np.array([[0.5, "a"], [1.5, "b"]] * 5, object), [0, 1] * 5
    with pytest.raises(ValueError, match="set_output"):
        LogisticClassifier().fit(rows, labels)
    with pytest.raises(ValueError, match="one scorer"):
        LogisticClassifierCV(scoring=["f1", "accuracy"]).fit(rows[:, :1], labels)
