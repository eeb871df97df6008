"""The Newton step, and what it proves. No solver's own opinion is evidence for a status.

CONVERGED needs two facts: a bound on the gap to the infimum, and that the infimum is attained.
docs/mathematics.md derives each test.
"""

from .contrasts import Contrasts, ContrastsAndShift
from .examine import Examination, examine
from .face import Face, active_at
from .gap import exact_penalty_bound, most_rise, penalty_bound, rounding_gap
from .hessian import (
    LARGEST_MATRIX,
    check_matrix_size,
    curvature_at,
    hessian_at,
    multiply,
    multiply_loss,
)
from .linear import System
from .own_objective import decide_existence
from .preconditioner import assuming_even_curvature
from .saddle import is_local_minimum
from .separation import MOST_SEARCH_STEPS, Existence, known_existence, may_separate
from .step import Inquiry
from .unknowns import AlongFace, Unknowns
