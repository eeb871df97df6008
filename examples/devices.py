"""A sweep over devices, and one fit on rows that are spread over them."""

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer

import logitax as lgx

jax.config.update("jax_num_cpu_devices", 4)  # Without accelerators, split the CPU in four.
devices = jax.local_device_count()
X, y = load_breast_cancer(return_X_y=True)

# Each device takes eight penalties.
grid = np.logspace(-4, 0, devices * 8).reshape(devices, 8)
sweep = jax.pmap(jax.vmap(lambda l2: lgx.fit(X, y, l2=l2)))(grid)
print(sweep)

# 569 rows do not divide evenly, so pad them with rows of zero weight.
extra = -len(X) % devices
padded = np.pad(X, ((0, extra), (0, 0))), np.pad(y, (0, extra)), np.pad(np.ones(len(X)), (0, extra))
by_row = jax.NamedSharding(
    jax.make_mesh((devices,), ("rows",), devices=jax.local_devices()), jax.P("rows")
)
X_sharded, y_sharded, weight = jax.device_put(padded, by_row)
sharded = lgx.fit(X_sharded, y_sharded, sample_weight=weight, l2=1.0)
print(sharded)
