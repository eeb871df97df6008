"""Train an encoder through `fit`: the head is refitted exactly at every step, never trained."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import logitax as lgx

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X.astype("float32") / 16, y, random_state=0)


class Classifier(eqx.Module):
    encoder: eqx.nn.MLP

    def __call__(self, X_support, y_support, X_query):
        """The query rows' logits, from a head fitted to the support rows."""
        encode = jax.vmap(self.encoder)
        head = lgx.fit(encode(X_support), y_support, l2=1e-2, n_classes=10).model
        return lgx.logits(head, encode(X_query))


@eqx.filter_jit
def train_step(model, state, key):
    support, query = jax.random.choice(key, len(X), (2, 256), replace=False)
    rows, labels = jax.numpy.asarray(X), jax.numpy.asarray(y)

    def query_loss(model):
        logits = model(rows[support], labels[support], rows[query])
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels[query]).mean()

    updates, state = optimiser.update(eqx.filter_grad(query_loss)(model), state)
    return eqx.apply_updates(model, updates), state


def held_out_accuracy(model):
    return float((model(X, y, X_test).argmax(1) == y_test).mean())


model = Classifier(eqx.nn.MLP(64, 6, width_size=32, depth=1, key=jax.random.key(0)))
optimiser = optax.adam(1e-2)
state = optimiser.init(eqx.filter(model, eqx.is_array))

before = held_out_accuracy(model)
for step in range(80):
    model, state = train_step(model, state, jax.random.key(step))
after = held_out_accuracy(model)
print(f"Held-out accuracy: {before:.2f} before, {after:.2f} after")
