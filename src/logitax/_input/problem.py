"""The arguments that state an objective, converted and checked against each other's shapes."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.arrays import as_count, as_flag, widest
from .._core.labels import is_pandas, labels_of
from .._core.models import Model, check_model
from .._designs import DenseMatrix, Features
from .._likelihoods import Binary, Conditional, Likelihood, LogLoss, Softmax, likelihood_of
from .._newton import check_matrix_size
from .._objective import Problem
from .._penalties import LassoByClass, Penalty, Prior, RidgeByClass
from .custom import as_penalties, check_combination, prior_among, read_terms, with_loss
from .encoder import Encoder, check_order, check_same_columns, encode_with, encoder_of, names_of
from .features import as_features, is_half_precision, read_floats
from .row_data import read_row_data
from .tables import check_indexes

OBJECTIVE = {"l2", "l1", "sample_weight", "offset", "penalize_bias", "penalty", "loss_fn", "firth"}
OBJECTIVE |= {"standardize", "row_data"}
_MOST_CLASSES = 10**6
_MOST_COEFFICIENTS = 2**31 - 1


def make_problem(
    X: Any,
    y: Any,
    likelihood: Likelihood,
    *,
    l2: Any = 0.0,
    l1: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    use_bias: Any = True,
    penalize_bias: Any = False,
    penalty: Any = None,
    loss_fn: Any = None,
    firth: Any = False,
    standardize: Any = False,
    row_data: Any = None,
) -> Problem:
    """Convert the arguments and check their shapes."""
    X = DenseMatrix(X) if is_half_precision(X) else as_features(X)
    dtype = widest(X.dtype)
    if len(X.shape) != 2:
        hint = " For one feature, pass `X[:, None]` or `X.to_frame()`. Were X and y swapped?"
        hint = hint if len(X.shape) == 1 else " To fit a stack of data sets, use `jax.vmap`."
        raise ValueError(f"`X` must have shape (rows, features), not {X.shape}.{hint}")
    n, d = X.shape
    if d == 0:  # A sparse matrix stores at least one entry.
        X = DenseMatrix(np.zeros((n, 0), X.dtype))
    has_prior = prior_among(penalty) is not None
    if has_prior and not (n or np.size(y) or X.options):  # The same as one row of no weight.
        X, y, sample_weight, offset, n = DenseMatrix(np.zeros((1, d), X.dtype)), [0], [0], None, 1
    if n == 0:
        raise ValueError("`X` has no rows. Check the filter or split that produced it.")
    use_bias, penalize_bias = as_flag(use_bias, "use_bias"), as_flag(penalize_bias, "penalize_bias")
    if X.options:
        likelihood, use_bias = _among_options(X.options, likelihood, loss_fn, firth), False
    if penalize_bias and not use_bias:
        raise ValueError("`penalize_bias=True` needs a bias, but the model has none.")
    if d == 0 and not use_bias:
        raise ValueError("`X` has no columns and `use_bias=False`: there is nothing to fit.")

    as_count(math.prod(likelihood.by_class) * d, "n_classes * features", 0, _MOST_COEFFICIENTS)

    def strength(value: Any, name: str) -> Any:
        value = read_floats(value, name, dtype)
        shapes = dict.fromkeys([(), (d,), (*likelihood.by_class, d)])
        if value.shape not in shapes:
            raise ValueError(
                f"`{name}` must be a scalar or have one entry per feature or weight, "
                f"{' or '.join(map(str, list(shapes)[1:]))}, not shape {value.shape}. To try "
                "several values, use `jax.vmap` or `fit_path`."
            )
        if penalize_bias and value.ndim:
            raise ValueError(f"`penalize_bias=True` needs a scalar `{name}`.")
        return value

    if sample_weight is not None:
        sample_weight = _per_row(read_floats(sample_weight, "sample_weight", dtype), n)
        if sample_weight.shape != (n,):
            raise ValueError(f"`sample_weight` must have shape ({n},), not {sample_weight.shape}.")
    if offset is not None:
        X, offset = with_offset(X, offset, likelihood.log_loss)
        offset = offset.T
    y, by_class = _as_labels(y, n, likelihood, dtype), []
    l2, l1 = strength(l2, "l2"), None if l1 is None else strength(l1, "l1")
    if l2.ndim == 2:
        l2, by_class = np.zeros((), dtype), [RidgeByClass(l2)]
    if l1 is not None and l1.ndim == 2:
        l1, by_class = None, [*by_class, LassoByClass(l1)]
    if row_data is not None:
        row_data = read_row_data(row_data, n, dtype)
    likelihood, net = with_loss(likelihood, loss_fn, row_data, dtype), Penalty(l2, l1)
    problem = Problem(X, y, sample_weight, offset, net, likelihood, use_bias, penalize_bias)
    standardize = as_flag(standardize, "standardize") and d > 0
    problem = problem.replace(standardize=standardize, row_data=row_data, has_prior=has_prior)
    if penalty is None and firth is False and not by_class:
        return problem
    terms = read_terms([*by_class, *as_penalties(penalty, "penalty")], problem)
    problem = problem.replace(terms=terms, firth=(firth := as_flag(firth, "firth")))
    check_combination(problem)
    if firth:
        check_matrix_size(d + use_bias, "`firth=True`", "Use `l2` instead.")
    return problem


def problem_for(model: Model, X: Any, y: Any, **objective: Any) -> Problem:
    """The problem that `model` belongs to, in the wider of its dtype and X's."""
    check_model(model)
    check_alignment(X, y, objective)
    check_penalties(model.encoder, X, objective)
    X = features_for(model, X)
    return make_problem(
        X, y, likelihood_of(model, X.options), use_bias=model.bias is not None, **objective
    )


def check_alignment(X: Any, y: Any, arguments: dict[str, Any]) -> None:
    names = "sample_weight", "offset", "clusters", "folds"
    per_row = {name: arguments.get(name) for name in names}
    for path, leaf in jax.tree.leaves_with_path(arguments.get("row_data")):
        if is_pandas(leaf):
            per_row[f"row_data{jax.tree_util.keystr(path)}"] = leaf
    check_indexes(dict(X=X, y=y) | per_row)


def check_penalties(encoder: Encoder | None, X: Any, objective: dict[str, Any]) -> None:
    """Refuse those that were made for other columns, or for another order of them."""
    penalties, encoder = as_penalties(objective.get("penalty"), "penalty"), encoder_of(encoder, X)
    labels = {name: labels_of(objective.get(name)) for name in ("l2", "l1")}
    check_order(encoder, names_of(encoder, X), **labels, penalty=labels_of(*penalties))
    for prior in (each for each in penalties if isinstance(each, Prior)):
        if encoder is not None and prior._encoder is not None:
            check_same_columns(encoder, prior._encoder, "The `Prior`")


def features_for(model: Model, X: Any) -> Features:
    check_model(model)
    X = as_features(encode_with(model.encoder, X))
    check_width(X, model.weights.shape[-1])
    if X.options and (model.weights.ndim > 1 or model.bias is not None):
        raise ValueError(
            "`Choices` go with a LogisticRegression that has no bias, such as their `fit` gives."
        )
    return as_features(X, dtype=widest(X.dtype, model.weights.dtype))


def check_width(X: Features, d: int) -> None:
    if X.shape[-1:] != (d,):
        raise ValueError(f"The model has {d} features, but `X` has shape {X.shape}.")


def check_keywords(given: dict[str, Any], known: set[str]) -> None:
    if unknown := given.keys() - known:
        raise TypeError(f"Unexpected keyword argument {unknown.pop()!r}.")


def as_likelihood(n_classes: Any) -> Likelihood:
    return (
        Binary()
        if n_classes is None
        else Softmax(as_count(n_classes, "n_classes", 2, _MOST_CLASSES))
    )


def with_offset(X: Features, offset: Any, likelihood: LogLoss) -> tuple[Features, Any]:
    """X without the options that `offset` removes, and that offset in the logits' shape."""
    offset, shape = read_floats(offset, "offset", widest(X.dtype)), X.shape[:-1] + likelihood.shape
    if offset.shape == (*shape, 1):
        offset = offset[..., 0]
    elif offset.shape == likelihood.shape:
        offset = jnp.broadcast_to(offset, shape)
    elif offset.shape != shape:
        raise ValueError(f"`offset` must have the logits' shape, {shape}, not {offset.shape}.")
    return X.without(likelihood.is_mask(offset)) if X.options else X, offset


def _among_options(k: int, stated: Likelihood, loss_fn: Any, firth: Any) -> Likelihood:
    if stated.shape not in ((), (k,)):
        raise ValueError(f"The `Choices` have {k} options, where {stated.shape[0]} were expected.")
    for name in ["`loss_fn`"] * (loss_fn is not None) + ["`firth=True`"] * as_flag(firth, "firth"):
        raise ValueError(
            f"{name} cannot be combined with `Choices`, which are fitted by the log loss of the "
            "differences between a row's options."
        )
    return Conditional(k)


def _per_row(values: Any, n: int) -> Any:
    return values[:, 0] if values.shape == (n, 1) else values


def _as_labels(y: Any, n: int, likelihood: Likelihood, dtype: Any) -> Any:
    y = _per_row(read_floats(y, "y", dtype), n)
    if y.shape not in ((n,), (n, *likelihood.shape)):
        shapes = f"({n},)" + "".join(f" or ({n}, {k})" for k in likelihood.shape)
        hint = ""
        if y.ndim == 2 and len(y) == n and not likelihood.shape:
            hint = (
                " For several classes, pass `n_classes`. For several labels that can hold at once, "
                "fit each column: `jax.vmap(lambda y: fit(X, y), in_axes=1)(y)`."
            )
        raise ValueError(f"`X` has {n} rows, so `y` must have shape {shapes}, not {y.shape}.{hint}")
    return y.T
