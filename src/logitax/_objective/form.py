"""The form in which a problem is solved, chosen from its shapes alone.

Costs are counted in multiplications. A quasi-Newton step reads the entries of X twice, which costs
as much as 14 multiplications in a matrix product for each. With several logits the products first
rearrange X, which makes that 40, and each logit adds three.
"""

import dataclasses
import math

import jax

from .._core.devices import AxisName, psum
from .problem import Problem

_LARGEST_UNASKED_MATRIX = 768  # Coefficients. Every lane of a `vmap` plans several such.
_LARGEST_FOR_ONE_STEP = 4096  # If `prox` takes one step for all, only a matrix undoes the scales.
_MOST_IN_CLASS_MATRICES = 2**21  # Entries. A few times those of the largest unasked matrix.
_STEPS_FOR_CLASS_MATRICES = 20  # What they may cost. An easy solve without them takes as many.
_LARGEST_CORRELATION = 1024  # Columns.
_TYPICAL_STEPS = 60  # Of L-BFGS on correlated columns, with only their scales undone.
_MOST_PATIENCE = 300
_AFFORDABLE = 5e9  # About a tenth of a second.
_SPARSE_GRAM = 2e7  # Columns times entries. A sparse Gram matrix takes a pass for each column.
_MOST_UNBLOCKED = 2**24
_SAMPLED_ROWS = 200  # For each coefficient. A head start on that many leaves three steps to take.
_LEAST_SAMPLE = 8192  # Rows.
_LEAST_STRIDE, _LEAST_STRIDE_TO_EXAMINE = 8, 16  # A larger sample does not repay its steps.
_FEW_COLUMNS, _VERY_FEW_COLUMNS = 256, 128  # Get correlations at any cost; with fewer rows too.
_HESSIANS = 4  # About this many finish a fit.
_LEAST_FOR_A_LANE = 1e5  # A cheaper Hessian takes less time than launching its kernels.
_SMALLEST_SET, _LARGEST_SPARSE_SET = 128, 4000  # Columns. Longer vectors get XLA's slower sums.
_MOST_COPIED = 2**23  # Entries of a dense working set.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Form:
    """
    Attributes:
        correlation: whether the preconditioner decomposes the columns' correlation matrix.
        matrix: whether Newton's method forms the Hessian, or else only multiplies by it.
        patience: the L-BFGS steps that cost as much as finishing by Newton's method would.
        working_set: how many columns a lasso is solved on at a time; zero for all.
        row_span: whether the first step solves the problem in the span of its few rows.
        stride: if not zero, the first step solves the problem on rows this far apart.
        by_class: whether, with no `matrix`, each class's own Hessian preconditions a softmax.
        by_lane: whether the lanes of a `vmap` form a `matrix` in turn, and only if they need it.
    """

    correlation: bool
    matrix: bool
    patience: int = _MOST_PATIENCE
    working_set: int = 0
    row_span: bool = False
    stride: int = 0
    by_class: bool = False
    by_lane: bool = False

    @property
    def of_a_pass(self) -> "Form":
        """As much of it as a pass over the rows depends on, so that more fits share that stage."""
        return Form(False, False, 0, min(self.working_set, 1), self.row_span, self.stride)

    @property
    def subsamples(self) -> bool:
        """Whether the first examinations read only that sample. It must be small to repay them."""
        return self.matrix and self.stride >= _LEAST_STRIDE_TO_EXAMINE


def choose_form(problem: Problem, axis_name: AxisName, has_head_start: bool) -> Form:
    """The cheapest form that gives up no promise, with a head start only if that is allowed."""
    size, (local, d) = problem.X.size(), problem.X.shape
    n, p, k = psum(local, axis_name), d + problem.use_bias, math.prod(problem.likelihood.by_class)
    logits = math.prod(problem.likelihood.shape)
    step = size.entries * (14 if k == 1 else 40 + 3 * k) + 200 * k * p + 1e6
    budget, rows = _TYPICAL_STEPS * step, local // size.shards

    def decomposition(m: int) -> float:
        return 8 * m**3 + 1e3 * m**2

    has_head_start &= problem.is_standard
    is_ridge = has_head_start and problem.penalty.is_smooth and size.is_blocked
    row_span = is_ridge and size.is_dense and axis_name is None and size.shards == 1 and 2 * n <= p
    row_span &= problem.penalty.l2.ndim == 0 and not problem.standardize
    row_span &= n * n * p + decomposition(n) <= 2 * budget  # The lanes of a sweep share it.
    stride = rows // max(_SAMPLED_ROWS * k * p, _LEAST_SAMPLE * k // logits)

    # Small tables get the correlations whatever the cost, since they reveal collinear columns.
    has_gram = size.has_gram or d * size.entries <= _SPARSE_GRAM
    most_columns = min(max(n, _VERY_FEW_COLUMNS), _LARGEST_CORRELATION)
    cost = size.is_dense * min(n, 64 * p) * p * p + decomposition(p)
    correlation = has_gram and not row_span and p <= most_columns
    correlation &= p <= _FEW_COLUMNS or cost <= budget

    # Firth's Hessian takes a Gram matrix for each of its columns.
    newton = _HESSIANS * (n * logits * (k * p) ** 2 * (p if problem.firth else 1) + (k * p) ** 3)
    shares_a_step = any(
        t.is_proximal and not t.penalty.takes_step_per_weight for t in problem.terms
    )
    largest = _LARGEST_FOR_ONE_STEP if shares_a_step else _LARGEST_UNASKED_MATRIX
    matrix = has_gram and k * p <= largest
    if not shares_a_step and (k > 1 or not problem.is_standard):  # Products are often cheaper.
        matrix &= newton <= max(
            4 * budget,
            _AFFORDABLE * problem.penalty.is_smooth * (problem.has_prior or not problem.terms),
        )
    matrix &= not row_span  # Nearly all of a basis would be exact dependences.
    if not size.is_blocked:  # Blocks bound the basis's memory.
        matrix &= local * k * k * p <= _MOST_UNBLOCKED
    elif not (size.is_dense or problem.X.options) and problem.is_standard:
        matrix &= newton <= max(2 * budget, _AFFORDABLE)  # A basis makes cheap rows dense.
    by_class = has_gram and k > 1 and problem.likelihood.is_log_loss and not (matrix or row_span)
    by_class &= problem.penalty.is_smooth and k * p * p <= _MOST_IN_CLASS_MATRICES
    by_class &= k * (n + p) * p * p <= _STEPS_FOR_CLASS_MATRICES * step
    patience = min(max(round(2 * newton / step), _TYPICAL_STEPS), _MOST_PATIENCE)

    return Form(
        correlation and problem.penalty.is_smooth,
        matrix,
        patience if matrix else _MOST_PATIENCE,
        _working_set(rows, d, size.is_dense)
        * (has_head_start and size.narrows and not problem.penalty.is_smooth),
        row_span,
        stride * (is_ridge and stride >= _LEAST_STRIDE),
        by_class,
        by_lane=axis_name is None and newton >= _HESSIANS * _LEAST_FOR_A_LANE,
    )


def _working_set(rows: int, d: int, is_dense: bool) -> int:
    """A lasso keeps fewer columns than there are rows, and seldom much more than half as many."""
    kept, third = max(5 * rows // 8, _SMALLEST_SET), d // 3
    if not is_dense:  # Only the set's entries cost much.
        return min(kept, third, _LARGEST_SPARSE_SET) * (third >= _SMALLEST_SET)
    kept = min(kept, _LARGEST_UNASKED_MATRIX)  # A copy, whose every column costs time and memory.
    return kept * (kept <= third and rows * kept <= _MOST_COPIED)
