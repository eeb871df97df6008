"""Run by test_devices.py: fits with the other process, holding only half of the rows."""

import sys

import jax

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address,
    num_processes=2,
    process_id=rank,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
    initialization_timeout=120,
)

from support import synthetic  # noqa: E402

import logitax as lgx  # noqa: E402

rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
halves = (array[100 * rank : 100 * (rank + 1)].astype("float32") for array in synthetic())
X, y = (jax.make_array_from_process_local_data(rows, half) for half in halves)
result = lgx.fit(X, y, l2=0.01)
result.raise_for_status()
print(result.model.weights.tolist())
