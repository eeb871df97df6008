"""How to fit, as opposed to what."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from .._core.devices import AxisName
from .._core.module import Module
from .._core.tolerances import tolerances
from .._objective import Form, Problem, choose_form
from .solver import Solver
from .stopping import EarlyStopping


class Options(Module):
    """The arguments of `fit` with these names.

    Attributes:
        history: the length of the history, or zero for none.
        chose_tol: once `with_tol` has filled in `tol`, whether the user gave it; until then None.
        searches: false if the search for separation is known to be needless.
    """

    solver: Solver
    tol: Any
    early_stopping: EarlyStopping | None
    max_steps: Any
    history: int = eqx.field(static=True, default=0)
    progress: bool = eqx.field(static=True, default=False)
    axis_name: AxisName = eqx.field(static=True, default=None)
    chose_tol: Any = None
    searches: bool = eqx.field(static=True, default=True)

    def settings(self) -> dict[str, Any]:
        """The traced scalars, by name. None of them may be negative."""
        settings = {} if self.early_stopping is None else self.early_stopping.settings()
        settings |= {} if self.tol is None else {"tol": self.tol}
        return settings | {"max_steps": self.max_steps} | self.solver.settings()

    @property
    def closes_over_values(self) -> bool:
        """Whether it holds Python closures, in which traced values can hide."""
        rule = self.early_stopping
        return self.solver.closes_over_values or (rule is not None and rule.closes_over_values)

    def form_for(self, problem: Problem, is_warm: bool) -> Form:
        """A start that `is_warm` needs no sample, and early stopping allows no head start."""
        has_head_start = self.solver.is_default and self.early_stopping is None
        form = choose_form(problem, self.axis_name, has_head_start)
        matrix, stride = form.matrix or self.solver.is_newton, form.stride * (not is_warm)
        return dataclasses.replace(form, matrix=matrix, stride=stride)

    def with_tol(self, dtype: DTypeLike) -> "Options":
        """The same options, in a structure that does not depend on whether `tol` was given."""
        tol = np.array(tolerances(dtype).default_tol) if self.tol is None else self.tol
        return self.replace(tol=tol, chose_tol=np.bool_(self.tol is not None))

    def tolerance(self, dtype: DTypeLike) -> Array:
        """The relative gap that must be proven. It alone decides the status."""
        return jnp.asarray(tolerances(dtype).default_tol if self.tol is None else self.tol, dtype)

    @property
    def polishes(self) -> Any:
        """Whether to go on until the coefficients are accurate too. A chosen `tol` is final."""
        return self.solver.has_curvature and (
            self.tol is None if self.chose_tol is None else ~self.chose_tol
        )
