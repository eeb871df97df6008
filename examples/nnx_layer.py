"""The model as a trainable last layer in Flax NNX."""

import jax.numpy as jnp
import optax
from flax import nnx
from sklearn.datasets import load_breast_cancer

import logitax as lgx

X, y = load_breast_cancer(return_X_y=True)
X = jnp.asarray((X - X.mean(0)) / X.std(0))
adam = optax.adam(0.02)


# NNX trains only what is in an nnx.Param. A plain attribute raises, and nnx.data is never updated.
class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(30, 8, rngs=rngs)
        self.weights, self.bias = nnx.Param(jnp.zeros(8)), nnx.Param(jnp.zeros(()))

    def loss(self, X, y):
        head = lgx.LogisticRegression(self.weights[...], self.bias[...])
        return lgx.loss(head, jnp.tanh(self.hidden(X)), y)


@nnx.jit
def step(network, optimiser):
    value, gradient = nnx.value_and_grad(Network.loss)(network, X, y)
    optimiser.update(network, gradient)
    return value


network = Network(nnx.Rngs(0))
optimiser = nnx.Optimizer(network, adam, wrt=nnx.Param)
for _ in range(100):
    value = step(network, optimiser)
print(f"Loss {value:.3f}")
