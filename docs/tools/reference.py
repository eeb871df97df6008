"""Write docs/api.md from the docstrings. A test fails if that file is out of date."""

import inspect
import re
import textwrap
from pathlib import Path

import logitax as lgx

SECTIONS = {
    "Fitting": "fit FitResult Status ConvergenceWarning",
    "Models": "LogisticRegression SoftmaxRegression",
    "Data and files": "Encoder Table Choices save load",
    "Predicting": "logits predict_proba predict loss",
    "Penalties": "Quadratic GroupLasso Bounds Prior SmoothPenalty ProximalPenalty",
    "Solvers and stopping": "Newton LBFGS BFGS GradientDescent Plateau Validation",
    "Paths and cross-validation": "fit_path Path cross_validate CrossValidation",
    "Inference": "summary Summary covariance predict_interval marginal_effects Effects wald_test "
    "WaldTest loo_logits",
    "The Bayesian view": "laplace_samples log_evidence posterior",
    "Estimators": " ".join(f"sklearn.{name}" for name in lgx.sklearn.__all__),
    "Plots": " ".join(f"plot.{name}" for name in lgx.plot.__all__),
}
INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `python docs/tools/reference.py`. Edit those instead. -->

Shapes are for `n` rows, `d` features, `k` classes and `m` penalties. `p` is `d`, plus one for a
bias. `()` is a scalar. The estimators need the extra `sklearn`, and the plots the extra `plot`.
"""


def signature(name, value):
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return name + str(inspect.Signature(bare))


def as_markdown(docstring):
    """The entries under a heading such as "Args:" become a list."""

    def as_list(match):
        entries = re.split(r"\n(?=\S)", textwrap.dedent(match[2]).strip())
        pairs = (" ".join(entry.split()).split(": ", 1) for entry in entries)
        heading = {"Args": "Arguments"}.get(match[1], match[1])
        return f"**{heading}**\n\n" + "".join(f"- `{name}`: {text}\n" for name, text in pairs)

    return re.sub(r"^(Args|Attributes):\n((?: .*\n)+)", as_list, docstring + "\n", flags=re.M)


def as_item(docstring):
    """One paragraph, and under it the list of any arguments."""
    text, _, arguments = as_markdown(docstring).partition("**Arguments**\n")
    return " ".join(text.split()) + textwrap.indent(arguments, "    ").rstrip()


def members(cls):
    """The documented methods and properties that are ours, less a solver's private protocol."""
    if hasattr(cls, "propose") or hasattr(cls, "best_iterate"):
        return
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("logitax") else ():
            is_public = not name.startswith("_") or name in ("__call__", "__getitem__")
            is_code = inspect.isroutine(member) or isinstance(member, property)
            is_own = inspect.getattr_static(cls, name) is member
            if is_public and is_code and is_own and member.__doc__ and not name.startswith("set_"):
                yield name, getattr(cls, name)


def entry(name):
    *module, last = name.split(".")
    value = getattr(getattr(lgx, module[0]) if module else lgx, last)
    parts = [f"### `{name}`\n"]
    if name not in ("Status", "ConvergenceWarning"):
        lines = textwrap.fill(signature(name, value), 88, subsequent_indent="    ")
        parts.append(f"```py\n{lines}\n```\n")
    parts.append(as_markdown(inspect.getdoc(value)))
    is_built_in_penalty = name in ("Quadratic", "GroupLasso", "Bounds")
    if inspect.isclass(value) and not is_built_in_penalty:
        listed = [
            f"- `{member if isinstance(code, property) else signature(member, code)}`: "
            f"{as_item(inspect.cleandoc(code.__doc__))}\n"
            for member, code in members(value)
        ]
        parts += ["**Methods and properties**\n", "".join(listed)] if listed else []
    return "\n".join(parts)


def page():
    sections = (
        "\n".join([f"## {title}\n", *map(entry, names.split())])
        for title, names in SECTIONS.items()
    )
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "api.md").write_text(page(), encoding="utf-8")
