"""The second axis: the penalty on the coefficients. One file for each that users can name."""

from .bounds import Bounds
from .by_class import LassoByClass, RidgeByClass
from .group_lasso import GroupLasso
from .interface import ProximalPenalty, SmoothPenalty
from .penalty import Mask, Penalty, Scalar, Theta
from .prior import Prior, PriorTerm, factored_prior
from .quadratic import Quadratic
from .recession import Distance, Osculating, Recession, open_part, stops
from .term import SmoothTerm, Term
