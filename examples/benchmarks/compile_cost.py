"""What `fit` costs inside your own `jit`: fused kernels, and CPU seconds to trace and compile.

python compile_cost.py [NAME ...]
"""

import sys
import time

import jax
import jax.numpy as jnp
import optax

import logitax as lgx


def by_hand(X, y, l2):
    """The loop that one would otherwise write, as a yardstick."""

    def objective(theta):
        losses = optax.sigmoid_binary_cross_entropy(X @ theta[:-1] + theta[-1], y)
        return losses.mean() + l2 / 2 * theta[:-1] @ theta[:-1]

    def advance(carry):
        theta, state, _ = carry
        value, grad = optax.value_and_grad_from_state(objective)(theta, state=state)
        move, state = lbfgs.update(grad, state, theta, value=value, grad=grad, value_fn=objective)
        return theta + move, state, grad @ grad

    lbfgs, zeros = optax.lbfgs(), jnp.zeros(X.shape[1] + 1)
    return jax.lax.while_loop(lambda c: c[2] > 1e-8, advance, (zeros, lbfgs.init(zeros), jnp.inf))[
        0
    ]


def ridge(X, y, l2, k=None):
    return lgx.fit(X, y, l2=l2, n_classes=k)


def validation_loss(X, y, l2, k=None):
    return lgx.loss(ridge(X[:-10], y[:-10], l2, k).model, X[-10:], y[-10:])


def meta_loss(X, y, _):
    return jax.vmap(lambda X, y: validation_loss(X, y, 0.01, 5))(X, y).mean()


def table(n):
    levels = dict(town=list(map(str, range(50))), job=list("abcdefghijkl"))
    encoder = lgx.Encoder(["age", "town", "income", "job"], levels, list(levels), "error")
    return lgx.Table(floats(n, 2), jax.ShapeDtypeStruct((n, 2), "int32"), encoder)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


SMALL = 569, 30
PROGRAMS = {
    "optax": (by_hand, SMALL),
    "constant": (lambda X, y, _: ridge(X, y, 0.1), SMALL),
    "traced": (ridge, SMALL),
    "sweep": (
        lambda X, y, l2: jax.vmap(ridge, (None, None, 0))(X, y, l2 * jnp.arange(1, 51)),
        SMALL,
    ),
    "hypergradient": (jax.grad(validation_loss, 2), SMALL),
    "softmax": (lambda X, y, l2: ridge(X, y, l2, 10), (5000, 256)),
    "few_shot": (jax.grad(meta_loss), (16, 35, 128)),
    "tall": (ridge, (500_000, 100)),
    "table": (ridge, (50_000, 2), table(50_000)),
    "choices": (lambda X, y, l2: ridge(lgx.Choices(X), y, l2), (2000, 8), floats(2000, 5, 8)),
    "temperature": (
        lambda X, y, _: lgx.fit(lgx.Choices(X), y),
        (10_000, 1),
        floats(10_000, 1000, 1),
    ),
    "prior": (lambda X, y, s: lgx.fit(X, y, penalty=lgx.Prior(s)), SMALL),
    "posterior": (
        lambda X, y, s: lgx.fit(X, y, penalty=lgx.Prior(s + X[:30].T @ X[:30]), use_bias=False),
        SMALL,
    ),
    "lasso": (lambda X, y, l1: lgx.fit(X, y, l1=l1), SMALL),
}


def measure(program, shape, X=None):
    X, y = floats(*shape) if X is None else X, jax.ShapeDtypeStruct(shape[:-1], "int32")
    start = time.process_time()
    compiled = jax.jit(program).lower(X, y, jnp.float32(0.1)).compile()
    seconds = time.process_time() - start
    return compiled.as_text().count(" fusion("), seconds


def costs(*names):
    measure(by_hand, (100, 5))  # The compiler's own start is no part of any program.
    return {name: measure(*PROGRAMS[name]) for name in names or PROGRAMS}


if __name__ == "__main__":
    for name, (kernels, seconds) in costs(*sys.argv[1:]).items():
        print(f"{name:14}{kernels:5} kernels{seconds:6.1f} s")
