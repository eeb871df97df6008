"""What a fit returns, and what each status means."""

import enum
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .models import Model
from .transforms import T, is_traced


class Status(enum.IntEnum):
    """Why a fit ended. `FitResult.status` holds these codes as an int array.

    Attributes:
        CONVERGED: 0. The objective is within `tol` of an optimum that exists.
        EARLY_STOPPED: 1. `early_stopping` ended it.
        MAX_STEPS: 2. It ran out of steps.
        STALLED: 3. This dtype can neither get nearer an optimum nor prove that there is none.
        DIVERGED: 4. The iteration blew up.
        SEPARATED: 5. No finite optimum exists. The model can still predict.
        INVALID_INPUT: 6. An input is NaN, infinite or out of range. The model is NaN.
    """

    CONVERGED = 0
    EARLY_STOPPED = 1
    MAX_STEPS = 2
    STALLED = 3
    DIVERGED = 4
    SEPARATED = 5
    INVALID_INPUT = 6

    @classmethod
    def _missing_(cls, value: Any) -> "Status | None":
        """Lets `Status(result.status)` take an array."""
        return cls(value.item()) if eqx.is_array(value) and value.ndim == 0 else None


class ConvergenceWarning(UserWarning):
    """A fit, outside any trace, did not reach an optimum. The message has the remedy."""


REMEDIES = {
    Status.MAX_STEPS: "it ran out of steps. Raise `max_steps`, or use the default solver",
    Status.STALLED: (
        "this dtype can neither get nearer an optimum nor prove that there is none. Centre "
        "columns whose mean dwarfs their spread, drop nearly collinear ones, raise `l2` or `tol`, "
        "or use float64. With hundreds of coefficients, `solver=Newton()` is slower but resolves "
        "more. A penalty of your own must be convex"
    ),
    Status.DIVERGED: "the iteration blew up. Lower the learning rate, or use the default solver",
    Status.SEPARATED: (
        "no finite optimum exists, because the features separate some rows perfectly or a class "
        "has no weight. Use `l2 > 0` or, for two classes, `firth=True`. Give every class a row, or "
        "hold the bias too: by `penalize_bias=True` beside a positive `l2`, or by a `Prior`"
    ),
    Status.INVALID_INPUT: (
        "an input holds NaN, infinity, a label out of range, or a negative weight or penalty. "
        "Call `fit` on it outside `jit` and `vmap` to learn which"
    ),
}


class FitResult(eqx.Module):
    """The outcome of `fit`. Under `vmap` every field gains a leading axis.

    Attributes:
        model: the fitted model; NaN if the status is INVALID_INPUT.
        status: `()`, a `Status` code.
        steps: `()`, the number of updates made.
        loss: `()`, the objective at `model`, penalty included.
        optimality: `()`, a proven bound on `(loss - optimum) / optimum`, whatever the status.
            It is infinite where nothing could be proven. With `loss_fn` or `firth`, it is the
            local quadratic model's estimate.
        history: `(max_steps + 1,)`, the objective at the start and after each update, NaN past
            the last; None unless asked for.
    """

    model: Model
    status: Int[Array, "*lanes"]
    steps: Int[Array, "*lanes"]
    loss: Float[Array, "*lanes"]
    optimality: Float[Array, "*lanes"]
    history: Float[Array, "*lanes steps"] | None

    @property
    def converged(self) -> Bool[Array, "*lanes"]:
        """`()`, whether the status is CONVERGED."""
        return self.status == Status.CONVERGED.value

    def raise_for_status(self) -> None:
        """Raise `RuntimeError` unless every fit converged or stopped early as asked."""
        if is_traced(self.status):
            raise TypeError(
                "`raise_for_status` needs concrete values. Call it outside `jit` and `vmap`, "
                "or mask with `.converged`."
            )
        if message := describe_failures(self.status):
            raise RuntimeError(message)

    def __getitem__(self, index: Any) -> "FitResult":
        """Some of the fits in a stack of results, indexed like an array."""
        return pick_lanes(self, self.status.shape, index)

    def __iter__(self) -> Iterator["FitResult"]:
        return (self[lane] for lane in range(len(self.status) if self.status.ndim else 1))

    def __repr__(self) -> str:
        if is_traced(self) or not all(map(eqx.is_array, (self.status, self.loss))):
            return eqx.tree_pformat(self)
        status, model = np.asarray(self.status), eqx.tree_pformat(self.model, width=200)
        if status.ndim:
            return f"FitResult(shape={status.shape}, status=[{tally(status)}], model={model})"
        return (
            f"FitResult(status={Status(status).name}, steps={self.steps}, loss={self.loss:.7g}, "
            f"optimality={self.optimality:.1e}, model={model})"
        )


def tally(status: Any) -> str:
    codes, counts = np.unique(np.asarray(status), return_counts=True)
    return ", ".join(f"{n} {Status(code).name}" for code, n in zip(codes, counts, strict=True))


def pick_lanes(stack: T, shape: tuple[int, ...], index: Any) -> T:
    if not shape:
        raise TypeError(f"This is a single {type(stack).__name__}, not a stack; read its fields.")
    # NumPy refuses an index out of range, which JAX would clamp.
    axes = jnp.indices(shape) if is_traced(index) else np.indices(shape)
    index = tuple(axis[index] for axis in axes)
    return jax.tree.map(lambda leaf: leaf[index], stack)


def void_if(invalid: Bool[Array, ""], result: FitResult) -> FitResult:
    """The result of a fit on invalid input, where `invalid`; otherwise `result`."""
    model, loss, optimality, history = jax.tree.map(
        lambda leaf: jnp.where(invalid, jnp.nan, leaf),
        (result.model, result.loss, result.optimality, result.history),
    )
    status = jnp.where(invalid, Status.INVALID_INPUT.value, result.status)
    return FitResult(model, status, result.steps, loss, optimality, history)


def describe_failures(status: Int[ArrayLike, "..."], remedies: dict[Status, str] = REMEDIES) -> str:
    """A sentence for each kind of failure among these fits; empty if there is none."""
    codes = np.asarray(status)
    sentences = []
    for failure, remedy in remedies.items():
        failed = codes == failure.value
        if failed.any():
            who = "The fit"
            if codes.ndim:
                first = np.argwhere(failed)[0].tolist()
                who = f"{failed.sum()} of {codes.size} fits, the first at index {first},"
            sentences.append(f"{who} ended with {failure.name}: {remedy}.")
    return " ".join(sentences)
