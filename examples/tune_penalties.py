"""Tune a penalty for each feature by gradient descent on a validation loss."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import logitax as lgx

data = load_breast_cancer()
X, X_val, y, y_val = train_test_split(data.data, data.target, test_size=0.5, random_state=0)
X, X_val = (X - X.mean(0)) / X.std(0), (X_val - X.mean(0)) / X.std(0)


def validation_loss(log_l2):
    return lgx.loss(lgx.fit(X, y, l2=jnp.exp(log_l2)).model, X_val, y_val)


@jax.jit
def step(log_l2, state):
    value, gradient = jax.value_and_grad(validation_loss)(log_l2)
    updates, state = optimiser.update(gradient, state)
    return log_l2 + updates, state, value


optimiser, log_l2 = optax.adam(0.1), jnp.log(jnp.full(30, 0.1, float))
state, losses = optimiser.init(log_l2), []
for _ in range(50):
    log_l2, state, value = step(log_l2, state)
    losses.append(value)
print(f"Validation loss: {losses[0]:.3f} before, {losses[-1]:.3f} after")
print("Least penalised:", ", ".join(data.feature_names[jnp.argsort(log_l2)[:3]]))
