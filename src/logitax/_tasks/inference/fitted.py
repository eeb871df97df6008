"""A fitted model and its objective, read back in, and whether the one is the other's optimum."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ..._core.control import select
from ..._core.exact import about
from ..._core.models import Model, check_model, pack, with_encoder, without_nan
from ..._core.results import ConvergenceWarning
from ..._core.stages import constant, may_be, run, stage
from ..._core.transforms import Static, T, is_outside_any_trace, is_traced
from ..._core.warn import warn
from ..._designs import Choices, Frame
from ..._engine import Newton, Options, Phase, State, as_solver, minimise, set_out
from ..._input import (
    OBJECTIVE,
    check_keywords,
    explain_invalid,
    names_of,
    pad_call,
    pad_problem,
    problem_for,
)
from ..._likelihoods import Likelihood
from ..._newton import Existence, penalty_bound
from ..._objective import (
    Form,
    Objective,
    Problem,
    Survey,
    choose_form,
    make_objective,
    prepare,
    with_units,
)
from ..._penalties import Theta

_MOST_AT_ONCE = 2**24  # Numbers in the logits of a batch of vectors.

NOT_AT_OPTIMUM = (
    "The model is not at a finite optimum of this objective, so these figures do not hold. Pass "
    "the X, y, l2, standardize, sample_weight and offset of the fit, and check the fit's status. "
    "A fit with l1 has no such figures."
)
_SEPARATED = (
    "The data are separated, so the model is not at a finite optimum. What runs off to infinity is "
    "NaN here, and the rest holds. For finite estimates of all, use `firth=True` or `l2`."
)
_STATIONARY = 2e-6  # The relative decrement of an optimum: twice the gap that float32 promises.


def read_fit(
    asker: str, model: Any, X: Any, y: Any, objective: dict[str, Any], *refused: str
) -> Problem:
    """The problem that `model` solves. It must be smooth, with none of the `refused` options."""
    check_model(model)
    objective = dict(objective)
    of_model = dict(n_classes=[*model.weights.shape[:-1], None][0], use_bias=model.bias is not None)
    for name, value in of_model.items():  # So that one set of options can serve `fit` too.
        if (given := objective.pop(name, value)) != value and not isinstance(X, Choices):
            raise ValueError(f"`{name}` is {given}, but `model` was fitted with {name}={value}.")
    if (meaning := objective.pop("weights_are", None)) not in (None, "frequencies", "sampling"):
        raise ValueError(f"`weights_are` must be 'frequencies' or 'sampling', not {meaning!r}.")
    check_keywords(objective, OBJECTIVE)
    for name in refused:
        if objective.get(name) is not None and objective[name] is not False:
            raise ValueError(
                f"{asker} is not defined for a fit with `{name}`. Use `covariance` or "
                "`cross_validate`, or bootstrap with `jax.vmap` over `sample_weight`."
            )
    problem = problem_for(model, X, y, **objective)
    if problem.kink:
        raise ValueError(
            f"{asker} is not defined for a fit with {problem.kink}, which has no curvature at its "
            "kinks. Refit with a smooth penalty, or bootstrap with `jax.vmap` over `sample_weight`."
        )
    return problem


def read_bayesian_fit(
    asker: str, model: Any, X: Any, y: Any, objective: dict[str, Any], *refused: str
) -> Problem:
    """The same, where the objective must be a negative log posterior."""
    if objective.get("weights_are") == "sampling":
        raise ValueError(
            "`weights_are='sampling'` defines no posterior. Use `summary`, or bootstrap with "
            "`jax.vmap` over `sample_weight`."
        )
    return read_fit(asker, model, X, y, objective, "loss_fn", *refused)


class Verdict(NamedTuple):
    valid: Bool[Array, ""]
    at_optimum: Bool[Array, ""]
    separated: Bool[Array, ""]  # And at the limit, in which the other coefficients hold.


def report(verdict: Verdict, problem: Problem, model: Model, X: Any, *, warns: bool = True) -> None:
    """Outside a trace, raise for invalid input, and warn of a model that is no optimum."""
    if is_traced(verdict):
        return
    if not verdict.valid:
        message = explain_invalid(problem, names_of(model.encoder, X))
        raise ValueError(message or "`model` holds NaN. Check the fit's status.")
    if warns and not verdict.at_optimum:
        warn(_SEPARATED if verdict.separated else NOT_AT_OPTIMUM, ConvergenceWarning)


class Fitted(NamedTuple):
    """A model in the solver's coordinates, with what is known of it there.

    Attributes:
        problem: as stated.
        model: as given.
        loss: its likelihood, without the classes that have no weight, and with no derivative.
        stationary: whether the gap is as small as a fit leaves it.
        attained: whether the objective has an optimum.
        separated: whether it has none, since `direction` separates the data.
    """

    problem: Problem
    model: Model
    loss: Likelihood
    form: Form
    frame: Frame
    survey: Survey
    stationary: Bool[Array, ""]
    attained: Bool[Array, ""]
    separated: Bool[Array, ""]
    direction: Theta

    @property
    def valid(self) -> Bool[Array, ""]:
        is_number = without_nan(self.model)[1]
        return self.survey.valid & self.problem.column_penalty()[1] & is_number

    @property
    def theta(self) -> Theta:
        return about(self.frame.center, pack(without_nan(self.model)[0])) * self.frame.scale

    def objective(self) -> Objective:
        """With derivatives, and without Jeffreys' prior, which is no part of the information."""
        problem = self.problem.replace(firth=False)
        objective, _ = make_objective(problem, self.frame, self.form, None)
        return objective.replace(loss=self.loss.with_values_of(problem.likelihood))

    def verdict(self, knows_nothing: Bool[Array, ""] | bool = False) -> Verdict:
        at_optimum = self.stationary & self.attained & ~self.survey.lacks_class
        separated = (self.separated | self.survey.lacks_class) & self.valid
        return Verdict(self.valid, at_optimum, separated & (self.stationary | knows_nothing))


def ask(question: Callable[..., T], problem: Problem, model: Model, *others: Any) -> T:
    """`question(fitted, *others)`, after a fit that starts at `model` and may take no step."""
    model = with_encoder(model, None)
    options = Options(Newton(), None, None, np.int32(0), searches=not problem.firth)
    fit, narrow = (problem, model, options), None
    if is_outside_any_trace((problem, model, others)):  # As `fit` has it, to share its stages.
        fit = pad_call(problem, model, options.replace(solver=as_solver(None, problem)))
        if fit[0].X.shape[1] > problem.X.shape[1]:
            narrow = pad_problem(problem, keep_columns=True)
    return run(_answer, Static(question), fit, narrow, model, *others)


def _answer(
    question: Static, fit: tuple, narrow: Problem | None, model: Model, *others: Any
) -> Any:
    """If the `fit` has columns of padding, `narrow` is its problem without them."""
    padded, (init, options) = with_units(fit[0], None), constant(fit[1:])
    problem = padded if narrow is None else with_units(narrow, None)
    prepared, survey = prepare(padded, choose_form(padded, None, False))
    objective, (start, examiner) = set_out(constant(padded), prepared, survey, init, options)
    is_binary = objective.is_standard and not objective.loss.by_class  # As the bound needs.
    if is_binary and may_be(start.existence, Existence.ATTAINED):
        start = _prove_by_ridge(objective, survey, start)
    end = minimise(objective, survey, options, (start, examiner))
    found = _read(objective, survey, init, *end, Static(problem.X.shape[1]))
    fitted = Fitted(problem, model, objective.loss, objective.form, *found)
    return question.value(fitted, *others)


@stage
def _prove_by_ridge(objective: Objective, survey: Survey, s: State) -> State:
    """What spared the fit its Newton step spares this one too."""
    decrement = 2 * penalty_bound(objective, survey, s.point)[0]
    is_proven = decrement <= _STATIONARY * s.point.size
    is_proven &= s.existence == Existence.ATTAINED.value
    return select(is_proven, s._replace(phase=jnp.int32(Phase.DONE.value), estimate=decrement), s)


@stage
def _read(
    objective: Objective, survey: Survey, model: Model, end: State, inquiry: Any, d: Static
) -> tuple[Any, ...]:
    """The last fields of `Fitted`, for the first `d` columns and the bias."""
    # The estimate is the decrement: twice the gap, of which a float32 fit may leave 1e-6.
    decrement, (model, is_number) = end.estimate, without_nan(model)
    if objective.loss.by_class:  # A fit begins by shifting all classes to the least penalty.
        given = objective.loss.without_absent(objective.from_model(model))
        before, after = map(objective.penalty.value, (given, end.point.theta))
        decrement += before - after
    stationary = end.is_uninterrupted & is_number & (decrement <= _STATIONARY * end.point.size)
    attained, separated = (
        end.existence == each.value for each in (Existence.ATTAINED, Existence.SEPARATED)
    )
    columns = np.r_[: d.value, len(survey.means) - objective.use_bias : len(survey.means)]
    frame = Frame(*(part[columns] for part in objective.design.frame))
    direction = jnp.where(separated, inquiry.witness, 0)[..., columns]
    return frame, survey.of_columns(columns), stationary, attained, separated, direction


def in_batches(function: Callable[[Array], Any], items: Array, problem: Problem) -> Any:
    """`vmap`, over as many items at a time as leave room for the logits of each."""
    logits = problem.X.shape[0] * np.prod(problem.likelihood.shape, dtype=int)
    count = -(-len(items) // max(_MOST_AT_ONCE // logits, 4))
    if count == 1:
        return jax.vmap(function)(items)
    size = -(-len(items) // count)  # Equal batches compile once.
    batches = items[np.minimum(np.arange(count * size), len(items) - 1).reshape(count, size)]
    outputs = lax.map(jax.vmap(function), batches)
    return jax.tree.map(lambda stack: stack.reshape(-1, *stack.shape[2:])[: len(items)], outputs)


def matmul(*matrices: Array) -> Array:
    return functools.reduce(functools.partial(jnp.matmul, precision="highest"), matrices)


def combine(matrix: Array, vectors: Array) -> Array:
    """Linear combinations of a stack of arrays."""
    return jnp.tensordot(matrix, vectors, 1, precision="highest")
