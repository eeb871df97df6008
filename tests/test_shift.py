"""The shift of all of a softmax's classes, which only a penalty decides, on large columns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, synthetic, thorough

import logitax as lgx

pytestmark = pytest.mark.slow

Z, y = synthetic(300, 3, k=3)
SCALE = np.array([1, 5, 1e6])
X = np.float32(Z * SCALE + [0, 2010, 1.7e9])  # A year and a timestamp.
UNEVEN = np.arange(1.0, 10).reshape(3, 3) / 4
MEAN = np.cos(UNEVEN * 9) / SCALE


class Ridge(lgx.SmoothPenalty):
    strengths: jax.Array

    def value(self, weights):
        return (self.strengths * weights**2).sum() / 2


# Options that depend on a number, and at one their precision and mean for each weight.
CASES = dict(
    mean=(lambda s: dict(penalty=lgx.Quadratic(0.01, s * MEAN)), 1, MEAN),
    by_class=(lambda s: dict(l2=0.01 * UNEVEN**s), UNEVEN, 0),
    own=(lambda s: dict(penalty=Ridge(0.01 * UNEVEN**s)), UNEVEN, 0),
    prior=(lambda s: dict(penalty=lgx.Prior(s * np.array([1, 1, 1, 1e-4]))), 1, 0),
    bounds=(lambda s: dict(l2=0.01, penalty=lgx.Bounds(-0.2 * s, 0.2)), 1, 0),
    groups=(lambda s: dict(penalty=lgx.GroupLasso(0.01 * s)), 1, 0),
)


@pytest.mark.parametrize(
    "case", ["mean", "own", "bounds", *map(thorough, ["by_class", "prior", "groups"])]
)
def test_it_is_that_of_least_penalty_and_has_the_right_derivative(float64, case):
    options, precision, mean = CASES[case]

    @jax.jit
    def readout(t, X):
        weight = 1 + t[1] * np.cos(np.arange(200))
        fit = lgx.fit(X[:200], y[:200], n_classes=3, sample_weight=weight, **options(1 + t[0]))
        held_out = lgx.loss(fit.model, X[200:], y[200:])
        return jnp.append(fit.model.weights * SCALE[None].astype(X.dtype), held_out), fit

    derivative, fit = jax.jacrev(readout, has_aux=True)(np.zeros(2), X)
    assert fit.converged and fit.model.weights.dtype == np.float32
    pull = (precision * (np.float64(fit.model.weights) - mean) * SCALE).sum(0)
    assert np.abs(pull[-1]) < 1e-5

    up, down = (
        np.stack([readout(t, np.float64(X))[0] for t in h * np.eye(2)], 1) for h in (1e-3, -1e-3)
    )
    assert_close(derivative, (up - down) / 2e-3, 1e-3)
