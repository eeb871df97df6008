"""A fit on prepared data: `begin`, `iterate` and `conclude`, with the derivatives attached.

The loop gathers evidence and names no status. Only `conclude` decides one.
"""

from .conclude import Conclusion, Solved, conclude, finish, with_derivatives
from .first_order import GradientDescent
from .head_start import minimise
from .options import Options
from .progress import ProgressBar
from .solver import Solver
from .solvers import BFGS, LBFGS, Newton, as_solver
from .start import begin, first_point, penalise_and_begin, set_out
from .state import Phase, State
from .stopping import EarlyStopping, HeldOut, Plateau
