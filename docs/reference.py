"""Writes reference.md from kq's signatures and docstrings: python docs/reference.py"""

import inspect
import operator
import textwrap
from collections.abc import Iterator
from pathlib import Path

import typer

import kq
from kq import cli

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Reference

This page is generated from kq's docstrings, and `help()` on any name tells more. Arguments after `*` are keywords."""
SETTINGS = """`kq COMMAND --help` explains each.
In `--set METRIC.OPTION=VALUE`, a value is a number, `true`, `false`, `none`, a list, a `.npy` file or text."""

# A name, and then its members. Those after a bar get their signature alone.
# A * marks a class that users receive and do not make, so its constructor is not shown.
# A - shows only the docstring's first line, where another page or `help()` is the place for the rest.
SECTIONS = {
    "Measuring": [
        "-load",
        "-export",
        "-Dataset | read",
        "measure",
        "compare",
        "timeline",
        "Study | add report",
        "-repair",
        "*Report value array image first_divergence most_changed passed | scalars figure to_json save open",
        "Error",
        "-demo | data cheat",
    ],
    "Writing a metric": [
        "metric",
        "*Metric check fit summary across verdicts",
        "Quantity",
        "Array",
        "Range",
        "*Options | resolve batch_size",
        "PerSample | mean",
        "Estimate | with_error of_share from_jackknife from_replicates ratio_of_sums undefined",
        "Verdict",
        "rule",
        "testing | check_metric check_rule",
    ],
    "What a metric is given": [
        "*Model predict activations answer scores aim gradient backward positions real_positions | backward_each "
        "weights learned with_weights partner layer select trainable gradient_method operators linear_units distortion "
        "batch_size feeds given",
        "*signature.Signature",
        "*Layer channels_first",
        "-*Positions | extent arrange pool over_input",
        "*Batch targets rng | units",
        "*Samples model_labels | require batches longest model_flags words picture",
        "*Features pooled | spread of require_finite alongside",
        "*Context | note",
        "*Task check judge score errors distance | changed response truth has_odds log_odds",
        "-*Aim backward value | loss answer_from",
        "*Backward",
        "*Stored",
        "*Cut",
        "*Operator",
        "*LinearUnits",
    ],
    "Solvers": [
        "*NoiseProblem | solve",
        "*NoiseSolver solve_for",
        "*Solution score",
        "fitting | Moments cross_fit adam lbfgs principal_axes folds shuffled pooled window grid_of over_input "
        "side_by_side",
    ],
    "Other names": ["signature.Preprocess"],
}
CLOSING = """- `kq.hookimpl` marks a plugin's `kq_metrics`, `kq_tasks`, `kq_gradient_rules` or `kq_load_model`.
- `kq.Target` is the type of the option [`target`](models.md#tasks).
- `kq.Units` numbers the parts of an input that each get one level of noise.
- `kq.PartialGradient` warns that a gradient misses a [jump](limits.md#gradients).
- `kq.GAUSSIAN_ENTROPY` is ½ ln(2πe).
- `kq.convert.export(source, example)` gives a model's graph, and `kq.convert.save(graph, path)` writes it."""


def call(name: str, thing: object) -> str:
    """As it is called, without the annotations."""
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return f"`{name}`"
    given = [x.replace(annotation=x.empty) for x in inspect.signature(thing).parameters.values() if x.name != "self"]
    return f"`{name}{inspect.Signature(given)}`"


def summary(thing: object) -> str:
    assert thing.__doc__, f"{thing} needs a docstring"
    return inspect.cleandoc(thing.__doc__).partition("\n")[0]


def entry(line: str) -> Iterator[str]:
    main, _, minor = line.lstrip("*-").partition("|")
    name, *members = main.split()
    thing = operator.attrgetter(name)(kq)
    title = f"`kq.{name}`" if "*" in line else call(f"kq.{name}", thing)
    text = summary(thing) if line[0] == "-" else " ".join(thing.__doc__.split())
    yield f"**{title}**\\\n" + textwrap.fill(text, 120, break_on_hyphens=False)
    items = [f"- {call(x, getattr(thing, x))}: {summary(getattr(thing, x))}" for x in members]
    if minor:
        items.append("- " + ", ".join(call(x, getattr(thing, x)) for x in minor.split()))
    if items:
        yield "\n".join(items)


def commands() -> Iterator[str]:
    found = typer.main.get_command(cli.app).commands
    options = {name: [max(x.opts, key=len) for x in c.params if x.opts[0][0] == "-"] for name, c in found.items()}
    shared = [x for x in options["measure"] if x in options["compare"] and x in options["timeline"]]
    lines = []
    for name, command in found.items():
        arguments = [
            x.name.upper() if x.required else f"[{x.name.upper()}]" for x in command.params if x.opts[0][0] != "-"
        ]
        own = [x for x in options[name] if x not in shared or not set(shared) <= set(options[name])]
        taken = f" Options: `{' '.join(own)}`." * bool(own)
        lines.append(f"- `{' '.join(['kq', name, *arguments])}`: {summary(command.callback)}{taken}")
    yield "## Commands"
    yield "\n".join(lines)
    yield f"`measure`, `compare` and `timeline` share `{' '.join(shared)}`. {SETTINGS}"


def page() -> str:
    parts = [OPENING, *commands()]
    for heading, lines in SECTIONS.items():
        parts += [f"## {heading}", *(part for line in lines for part in entry(line))]
    return "\n\n".join([*parts, CLOSING]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
