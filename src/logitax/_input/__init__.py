"""From what users pass to a checked problem, and from a failure back to words.

Shapes and options are checked on the way in, so that works on tracers. Values are explained only
after a computation outside any trace has found one to be invalid.
"""

from .arguments import Call, needs_a_search, read_arguments
from .custom import as_penalties, prior_among
from .diagnosis import explain_invalid, explain_negative, explain_unknown_class
from .encoder import (
    Encoder,
    Table,
    check_order,
    encode_anew,
    encode_with,
    encoder_of,
    has_names,
    names_of,
)
from .factors import kind_of
from .features import read_floats
from .folds import Folds, read_folds
from .padding import pad_call, pad_problem, trim_model, trim_result, trim_rows, with_padded_rows
from .problem import (
    OBJECTIVE,
    check_alignment,
    check_keywords,
    features_for,
    problem_for,
    with_offset,
)
from .report import describe_separation, failures, raise_if_invalid, report
from .scores import read_score
from .tables import (
    Entries,
    as_feature_names,
    check_indexes,
    column_names,
    columns_of,
    listed,
    read_column,
    read_table,
)
from .validation import Validation
