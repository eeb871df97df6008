"""The user's own penalties and loss. Each is traced once here, so that a mistake has a name."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from .._core.transforms import is_traced, numpy_promotion
from .._core.user_code import Closure, Fields, fingerprint
from .._likelihoods import ROWS_ALONE, Custom, Likelihood
from .._objective import Problem
from .._penalties import Prior, PriorTerm, ProximalPenalty, SmoothPenalty, Term
from .row_data import made_up_like


def as_penalties(given: Any, name: str) -> tuple[Any, ...]:
    """The argument `name`: None, one penalty or several."""
    given = () if given is None else given if isinstance(given, tuple | list) else (given,)
    for penalty in given:
        if not isinstance(penalty, SmoothPenalty | ProximalPenalty | Prior):
            raise TypeError(
                f"`{name}` must be a Prior, a SmoothPenalty or a ProximalPenalty, such as "
                f"Quadratic(1.0), or a tuple of them; not {penalty!r}. For a ridge or a lasso, use "
                "`l2` or `l1`."
            )
    return tuple(given)


def prior_among(penalty: Any) -> Prior | None:
    """The first `Prior` in that argument, or the first that knows its columns."""
    priors = [each for each in as_penalties(penalty, "penalty") if isinstance(each, Prior)]
    return min(priors, key=lambda prior: prior._encoder is None, default=None)


@numpy_promotion()
def read_terms(given: list[Any], problem: Problem) -> tuple[Term | PriorTerm, ...]:
    classes, d = problem.likelihood.by_class, problem.X.shape[1]
    if not (d or all(isinstance(each, Prior) for each in given)):
        raise ValueError("`penalty` acts on the weights, and `X` has no columns.")
    return tuple(
        PriorTerm.of(each, (*classes, d + problem.use_bias), problem.dtype)
        if isinstance(each, Prior)
        else _read_term(each, np.zeros((*classes, d), problem.dtype))
        for each in given
    )


def check_combination(problem: Problem) -> None:
    proximal = [term.penalty for term in problem.terms if term.is_proximal]
    names = [term.name for term in problem.terms if term.is_proximal]
    if len(proximal) > 1:
        raise ValueError(
            f"Only one penalty may be proximal, not both {names[0]} and {names[1]}: the `prox` of "
            "a sum does not follow from its parts'. Write one ProximalPenalty for the sum."
        )
    if proximal and not (problem.penalty.is_smooth or proximal[0].composes_with_l1):
        raise ValueError(
            f"`l1` cannot be combined with {names[0]}: the `prox` of a sum does not follow from "
            "its parts'. Put the L1 term inside that penalty."
        )
    if problem.firth:
        l2 = problem.penalty.l2
        clashes = {
            "`n_classes`": bool(problem.likelihood.shape),
            "`l2`": is_traced(l2) or np.any(np.asarray(l2) != 0),
            "`l1`": not problem.penalty.is_smooth,
            "`penalty`": bool(problem.terms),
            "`loss_fn`": not problem.likelihood.is_log_loss,
        }
        for other in (name for name, clashing in clashes.items() if clashing):
            raise ValueError(
                f"`firth=True` cannot be combined with {other}. It is for the binary log loss with "
                "no other penalty."
            )


@numpy_promotion()
def with_loss(likelihood: Likelihood, loss_fn: Any, row_data: Any, dtype: Any) -> Likelihood:
    if loss_fn is None and row_data is not None:
        raise ValueError("`row_data` is for a `loss_fn(logits, labels, row_data)`. Pass one.")
    if loss_fn is None:
        return likelihood
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` must be a function of logits and labels, not {loss_fn!r}.")
    rows = 7 + sum(likelihood.shape)  # Unlike the number of classes.
    example = np.zeros((rows, *likelihood.shape), dtype)
    made_up = made_up_like(row_data, rows)
    several = (example, example) + (made_up,) * (row_data is not None)
    advice = (
        "It is given a few rows at a time. Pass what it needs of each row as `row_data`, which is "
        "then its third argument."
    )
    with _blaming("`loss_fn`", advice):
        shape = _shape_of(lambda *args: loss_fn(*args), *several)
    if shape != (rows,):
        raise ValueError(
            f"`loss_fn` must give one loss for each row: for logits and labels of shape "
            f"{example.shape}, shape ({rows},), not {shape}. Sum over the classes but not over the "
            "rows, and pass the rows' own weights as `sample_weight` and anything else of theirs "
            "as `row_data`."
        )
    with _blaming("`loss_fn`, given one row alone,", ROWS_ALONE):
        of_one = Closure(loss_fn, *jax.tree.map(lambda leaf: leaf[:1], several))
    of_several = Closure(loss_fn, *several)
    return Custom(
        likelihood.log_loss, of_one, of_several, rows, made_up, np.False_, np.zeros((), dtype)
    )


def _read_term(penalty: Any, weights: np.ndarray) -> Term:
    name, fields, code = type(penalty).__name__, Fields(penalty, weights.dtype), ""
    methods: dict[str, tuple[Any, ...]] = {"value": ((), weights)}
    if isinstance(penalty, ProximalPenalty):
        methods["prox"] = weights.shape, weights, np.ones((), weights.dtype)
    for method, (expected, *args) in methods.items():

        def call(fields: Fields, *args: Any, method: str = method) -> Any:
            return getattr(fields.rebuild(), method)(*args)

        with _blaming(f"`{name}.{method}`"):
            traced, output = jax.make_jaxpr(call, return_shape=True)(fields, *args)
        if (shape := getattr(output, "shape", type(output).__name__)) != expected:
            raise ValueError(
                f"`{name}.{method}` must return shape {expected} for weights of shape "
                f"{weights.shape}, not {shape}."
            )
        if is_traced(traced.consts):
            raise TypeError(f"`{name}.{method}` closes over a traced value. Make that a field.")
        if type(penalty).__module__.split(".")[0] != "logitax":  # Ours read no globals.
            code += fingerprint(call, fields, *args)
    return Term(
        Fields(penalty, weights.dtype, code),
        *(np.ones(shape, weights.dtype) for shape in ((), weights.shape[-1])),
    )


def _shape_of(function: Callable[..., Any], *args: Any) -> Any:
    output = jax.eval_shape(function, *args)
    return getattr(output, "shape", type(output).__name__)


@contextlib.contextmanager
def _blaming(name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        hint = "It must be written in JAX. " * isinstance(error, jax.errors.JAXTypeError)
        raise (ValueError if isinstance(error, ValueError) else TypeError)(
            f"{name} failed. {hint}{error} {advice}".strip()
        ) from error
