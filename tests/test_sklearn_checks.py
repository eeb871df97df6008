"""scikit-learn's conformance suite, with no expected failures."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from logitax.sklearn import LogisticClassifier


@pytest.mark.slow
def test_check_estimator():
    results = check_estimator(LogisticClassifier(), on_fail=None, on_skip=None)
    assert len(results) > 50
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
