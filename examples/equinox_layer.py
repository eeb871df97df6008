"""The model as a trainable last layer in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer

import logitax as lgx

X, y = load_breast_cancer(return_X_y=True)
X = jnp.asarray((X - X.mean(0)) / X.std(0))
adam = optax.adam(0.02)

hidden = eqx.nn.Linear(30, 8, key=jax.random.key(0))
network = eqx.nn.Sequential([hidden, eqx.nn.Lambda(jnp.tanh), lgx.LogisticRegression.zeros(8)])


@eqx.filter_jit
def step(network, state):
    def loss(network):
        return optax.sigmoid_binary_cross_entropy(jax.vmap(network)(X), y).mean()

    value, gradient = eqx.filter_value_and_grad(loss)(network)
    updates, state = adam.update(gradient, state)
    return eqx.apply_updates(network, updates), state, value


state = adam.init(eqx.filter(network, eqx.is_array))
for _ in range(100):
    network, state, value = step(network, state)
print(f"Loss {value:.3f}")
