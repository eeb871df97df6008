"""A linear probe on frozen features, with its penalty chosen by a vmapped sweep."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import logitax as lgx

pixels, y = load_digits(return_X_y=True)
projection = jax.random.normal(jax.random.key(0), (64, 128)) / 64
features = jax.nn.relu(pixels @ projection)  # Stands in for a pretrained encoder.
X, X_val, y, y_val = train_test_split(features, y, random_state=0)


def probe(l2):
    result = lgx.fit(X, y, l2=l2, n_classes=10)
    return (lgx.predict(result.model, X_val) == y_val).mean(), result.converged


grid = jnp.logspace(-4, 0, 5)
accuracy, converged = jax.jit(jax.vmap(probe))(grid)
for row in zip(grid, accuracy, converged, strict=True):
    print("l2={:.0e}  accuracy {:.3f}  converged {}".format(*row))
