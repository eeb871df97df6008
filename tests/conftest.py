import os
import tempfile

import jax
import jax.extend
import pytest

from logitax._core import stages
from logitax._core.transforms import numpy_promotion

os.environ["MPLBACKEND"] = "Agg"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, and starve the other worker.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share one GPU.
if jax.__version_info__[:2] == (0, 10):  # This version's newer code generator is twice as slow.
    os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
if "PYTEST_XDIST_WORKER" not in os.environ:  # The workers share what they compile, for one run.
    _cache = tempfile.TemporaryDirectory()
    os.environ["TESTS_COMPILED_IN"] = _cache.name
jax.config.update("jax_compilation_cache_dir", os.environ["TESTS_COMPILED_IN"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def internals():
    """Private functions expect NumPy's broadcasting, which the public ones set up for them."""
    with numpy_promotion():
        yield


@pytest.fixture(autouse=True, scope="module")
def compiler(request):
    """Compiling is most of the suite's time. Modules about accuracy set OPTIMISED = True."""
    # On a GPU, a lasso that is compiled without optimisation crashes with an illegal address.
    plain = not getattr(request.module, "OPTIMISED", False) and jax.default_backend() == "cpu"
    # JAX's caches do not know of this setting. And too many executables exhaust the memory maps.
    crowded = len(jax.extend.backend.get_backend().live_executables()) > 300
    if crowded or plain != jax.config.read("jax_disable_most_optimizations"):
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", plain)


@pytest.fixture
def compilations():
    """A list that grows whenever XLA compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.clear_caches()  # Or an earlier test could have done the compiling.
    stages._compiled.clear()  # Or its count could set off a clearing in this one.
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
