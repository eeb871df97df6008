"""Three solvers and a vmapped sweep on the breast cancer data. Saves breast_cancer.png."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import classification_report
from sklearn.model_selection import train_test_split

import logitax as lgx

data = load_breast_cancer()
X, X_test, y, y_test = train_test_split(data.data, data.target, test_size=0.25, random_state=124)
X, X_test = (X - X.mean(0)) / X.std(0), (X_test - X.mean(0)) / X.std(0)

start = lgx.LogisticRegression(np.full(30, 1e-5), 1.0)
plateau = lgx.Plateau(1e-6, window=20, every=10)
recipes = {
    "gradient descent": dict(solver=lgx.GradientDescent(0.05), early_stopping=plateau),
    "BFGS": dict(solver=lgx.BFGS()),
    "default": {},
}
results = {}
for name, recipe in recipes.items():
    results[name] = result = lgx.fit(
        X, y, l2=0.1, penalize_bias=True, init=start, max_steps=1000, history=True, **recipe
    )
    print(f"{name}: {result}")
    predicted = lgx.predict(result.model, X_test)
    print(classification_report(y_test, predicted, target_names=data.target_names))

grid = jnp.logspace(-4, 1, 100)
sweep = jax.jit(jax.vmap(lambda l2: lgx.fit(X, y, l2=l2, penalize_bias=True)))(grid)
sweep.raise_for_status()
train_loss = jax.vmap(lambda model: lgx.loss(model, X, y))(sweep.model)
test_loss = jax.vmap(lambda model: lgx.loss(model, X_test, y_test))(sweep.model)
print(f"Of {len(grid)} penalties, l2={grid[test_loss.argmin()]:.2g} has the lowest test loss.")

figure, (curve, convergence, penalties) = plt.subplots(
    1, 3, figsize=(12, 3.4), layout="constrained"
)
z = lgx.logits(results["default"].model, X_test)
line = jnp.linspace(z.min(), z.max(), 200)
curve.plot(line, jax.nn.sigmoid(line), color="black")
curve.scatter(z, y_test, marker="|", alpha=0.6)
curve.set(title="Test rows", xlabel="logit", ylabel="probability of benign")

for name, result in results.items():
    lgx.plot.history(result, label=name, ax=convergence)
convergence.set(title="Convergence", xscale="symlog", xlim=(0, 1000))

penalties.semilogx(grid, train_loss, label="training")
penalties.semilogx(grid, test_loss, label="test")
penalties.set(title="100 fits in one vmap", xlabel="l2", ylabel="log loss")
penalties.legend()
figure.savefig("breast_cancer.png", dpi=90)
print("Saved breast_cancer.png")
