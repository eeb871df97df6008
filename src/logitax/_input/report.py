"""Outside any trace, a status becomes an error or a warning."""

from typing import Any

import jax
import numpy as np

from .._core.results import REMEDIES, ConvergenceWarning, Status, describe_failures
from .._core.transforms import is_traced
from .._core.warn import warn
from .._engine import HeldOut
from .._objective import OWN_LOSS
from .arguments import Call
from .diagnosis import explain_invalid, explain_negative
from .tables import Names, describe_column, listed


def report(call: Call, status: Any, separating: Any = None) -> None:
    """Raise for invalid input, and warn of fits that reached no optimum."""
    if message := failures(call, status, separating):
        warn(message, ConvergenceWarning)


def failures(call: Call, status: Any, separating: Any = None) -> str:
    """The text of that warning, or none."""
    raise_if_invalid(call, status)
    message = describe_failures(status, _remedies(call))
    if message and separating is not None:
        message += describe_separation(separating, call.problem.X.shape[1], call.names)
    return message


def _remedies(call: Call) -> dict[Status, str]:
    """What the user wrote themselves is the likelier cause."""
    remedies, problem = dict(REMEDIES), call.problem
    smooth = [term.name for term in problem.terms if not (term.is_proximal or term.is_quadratic)]
    if own := smooth + ["`loss_fn`"] * (not problem.likelihood.is_log_loss):
        kink = (
            f"{' and '.join(own)} must have two derivatives. A penalty with a kink, as `abs` has, "
            "must be a ProximalPenalty or `l1`. If there is no kink, "
        )
        remedies |= {each: kink + REMEDIES[each] for each in (Status.STALLED, Status.MAX_STEPS)}
    if call.options.solver.closes_over_values:
        remedies[Status.MAX_STEPS] = (
            "optax settles at the optimum only if it adds nothing to the objective, as `adamw` "
            "adds its weight decay, and if its rate is low. Put any decay in `l2`. Otherwise "
            + remedies[Status.MAX_STEPS]
        )
    return remedies


def raise_if_invalid(call: Call, status: Any) -> None:
    invalid = np.asarray(status) == Status.INVALID_INPUT
    if invalid.any():
        message = _explain(call)
        if message or invalid.all():
            raise ValueError(message or describe_failures(status))
    known = (leaf for leaf in jax.tree.leaves(call.init) if not is_traced(leaf))
    if not all(np.isfinite(leaf).all() for leaf in known):
        raise ValueError(
            "`init` holds NaN or infinity. Leave it out, or start from a fit that succeeded."
        )


def describe_separation(separating: Any, d: int, names: Names) -> str:
    """A sentence that names the columns, from their parts in a stack of separating directions."""
    parts = np.asarray(separating)[..., :d]
    if not parts.any():
        return ""
    parts = parts.reshape(-1, d)
    parts = parts[parts.any(1).argmax()]
    columns = np.argsort(-parts, kind="stable")[: np.count_nonzero(parts >= parts.max() / 10)]
    described = listed([describe_column(column, names) for column in columns])
    return f" The separation lies mainly in column{'s' * (len(columns) > 1)} {described}."


def _explain(call: Call) -> str | None:
    if message := explain_invalid(call.problem, call.names):
        return message
    for name, setting in call.options.settings().items():
        if message := explain_negative(setting, name):
            return message
    if isinstance(rule := call.options.early_stopping, HeldOut):
        if message := explain_invalid(rule.problem, call.held_out_names, "Validation's "):
            return message
        if rule.score != OWN_LOSS and call.problem.is_standard:
            return "Validation's `score` is NaN at the start. For 'auc' its rows need two classes."
    culprits = [term.name for term in call.problem.terms]
    if culprits := ["`loss_fn`"] * (not call.problem.likelihood.is_log_loss) + culprits:
        return (
            f"{' or '.join(culprits)} is NaN or infinite where the fit starts, or its derivatives "
            "are. That is at zero weights, unless you pass `init`."
        )
    return None
