"""The three axes put together: the problem as stated, and the objective that solvers see."""

from .correlation import may_be_singular
from .form import Form, choose_form
from .objective import Objective, Point, Rows, make_objective
from .problem import Problem, is_nonnegative, linear, with_units
from .scores import OWN_LOSS, SCORES, Score
from .survey import Survey, prepare
