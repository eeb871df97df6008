"""The model as a trainable last layer, in Equinox and in Flax NNX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_breast_cancer

import logitax as lgx

X, y = load_breast_cancer(return_X_y=True)
X = jnp.asarray((X - X.mean(0)) / X.std(0))
adam = optax.adam(0.02)

# Equinox: the model is a layer like any other.
hidden = eqx.nn.Linear(30, 8, key=jax.random.key(0))
network = eqx.nn.Sequential([hidden, eqx.nn.Lambda(jnp.tanh), lgx.LogisticRegression.zeros(8)])


@eqx.filter_jit
def equinox_step(network, state):
    def loss(network):
        return optax.sigmoid_binary_cross_entropy(jax.vmap(network)(X), y).mean()

    value, gradient = eqx.filter_value_and_grad(loss)(network)
    updates, state = adam.update(gradient, state)
    return eqx.apply_updates(network, updates), state, value


state = adam.init(eqx.filter(network, eqx.is_array))
for _ in range(100):
    network, state, equinox_loss = equinox_step(network, state)
print(f"Equinox: loss {equinox_loss:.3f}")


# NNX trains only what is in an nnx.Param. A plain attribute raises, and nnx.data is never updated.
class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(30, 8, rngs=rngs)
        self.weights, self.bias = nnx.Param(jnp.zeros(8)), nnx.Param(jnp.zeros(()))

    def loss(self, X, y):
        head = lgx.LogisticRegression(self.weights[...], self.bias[...])
        return lgx.loss(head, jnp.tanh(self.hidden(X)), y)


@nnx.jit
def nnx_step(network, optimiser):
    value, gradient = nnx.value_and_grad(Network.loss)(network, X, y)
    optimiser.update(network, gradient)
    return value


network = Network(nnx.Rngs(0))
optimiser = nnx.Optimizer(network, adam, wrt=nnx.Param)
for _ in range(100):
    nnx_loss = nnx_step(network, optimiser)
print(f"Flax NNX: loss {nnx_loss:.3f}")
