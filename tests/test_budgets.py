"""What `fit` adds to a user's own `jit`, in kernels, which have no noise. Never raise a budget."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "benchmarks" / "compile_cost.py"
BUDGETS = dict(constant=170, traced=200, sweep=230, hypergradient=250, tall=250, lasso=280)
BUDGETS |= dict(softmax=250, few_shot=300)
BUDGETS |= dict(table=280, choices=250, temperature=250, prior=250, posterior=250)


@pytest.fixture(scope="module")
def kernels():
    """In a process of its own, with the compiler settings that users get."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # It acts after the fusing.
    environment["JAX_PLATFORMS"] = "cpu"  # The budgets are of a CPU's kernels.
    command = [sys.executable, SCRIPT, *BUDGETS]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return {name: int(count) for name, count, *_ in map(str.split, lines)}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_program_keeps_its_budget(kernels, name):
    assert kernels[name] <= BUDGETS[name]
