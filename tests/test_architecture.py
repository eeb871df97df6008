"""Imports point downward, and each stage of a fit does its own job alone."""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from support import assert_close, synthetic

import logitax as lgx
from logitax._engine import begin, conclude, minimise
from logitax._engine.state import Ending
from logitax._input import read_arguments
from logitax._objective import prepare

pytestmark = pytest.mark.usefixtures("internals")
PACKAGE = Path(lgx.__file__).parent
LAYERS = [
    {"_core"},
    {"_likelihoods", "_penalties", "_designs"},
    {"_objective"},
    {"_newton"},
    {"_engine"},
    {"_input"},
    {"_tasks"},
    {"__init__"},
    {"sklearn", "plot"},
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer}


def imported_folders(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            names = [[*base, *filter(None, (node.module or "").split("."))]]
        else:
            continue
        yield from ([*name, "__init__"][1] for name in names if name[0] == "logitax")


def test_a_folder_imports_only_from_those_below_it():
    edges = {
        (Path(path.relative_to(PACKAGE).parts[0]).stem, other)
        for path in PACKAGE.rglob("*.py")
        for other in imported_folders(path)
    }
    assert ("_tasks", "_engine") in edges
    assert [
        edge for edge in edges if edge[0] != edge[1] and HEIGHT[edge[0]] <= HEIGHT[edge[1]]
    ] == []


X, y = synthetic()
X = X * [1, 1e4, 1e-3, 1, 1] + [0, 0, 0, 2000, 0]
CALL = read_arguments(X, y, l2=0.01)


@pytest.fixture(scope="module")
def prepared():
    objective, survey = jax.jit(prepare)(CALL.problem, CALL.options.form_for(CALL.problem, False))
    return objective.with_penalty_of(CALL.problem), survey


@pytest.fixture(scope="module")
def outcome(prepared):
    @jax.jit
    def run(objective, survey, options):
        start = survey.null.penalised(objective.penalty)
        begun = begin(objective, survey, options, start, jnp.bool_(True))
        return minimise(objective, survey, options, begun)

    return run(*prepared, CALL.options)


def test_prepare_scales_the_columns_and_keeps_the_objective(prepared):
    objective, survey = prepared
    assert ((survey.squares > 0.05) & (survey.squares < 20)).all()
    theta = np.linspace(-1, 1, 6, dtype=np.float32)
    value, model = objective.evaluate(theta).value, objective.unpack(objective.to_user(theta))
    assert_close(value, reference.objective(model, X, y, 0.01), 1e-4)


def test_the_loop_ends_with_a_bound_that_holds(outcome):
    state, _ = outcome
    assert state.bound <= 5e-7 * state.point.value
    assert_close(state.point.value, reference.optimum(X, y, 0.01).loss, 1e-6)


def test_conclude_decides_from_the_evidence_alone(prepared, outcome):
    state, inquiry = outcome
    unproven = state._replace(bound=jnp.float32(1e-3))
    for expected, changed in {
        "CONVERGED": state,
        "STALLED": unproven,
        "MAX_STEPS": unproven._replace(steps=jnp.int32(1000)),
        "DIVERGED": state._replace(ending=jnp.int32(Ending.OVERFLOW.value)),
    }.items():
        status = jax.jit(conclude)(*prepared, CALL.options, changed, inquiry).result[1]
        assert lgx.Status(status).name == expected


def test_no_private_name_of_jax_is_read():
    sources = "".join(path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py"))
    assert not re.findall(r"jax\._[a-z]|\._trace\b|\.batch_dim\b|jax\.interpreters", sources)
