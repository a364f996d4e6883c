"""The options of every command that measures, and how their text becomes the library's arguments."""

import ast
import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import kq
from kq.cli import arguments as a, cluster
from kq.errors import Error

MASKS_HELP = "A folder of foreground masks named like the pictures, COCO's JSON, or a sheet of boxes."
CLASS_MAP_HELP = "The model's class for each of the data's: pug=dog,tabby=cat, a sheet, numbers or sorted."
TASK_HELP = "classification, multilabel, regression, segmentation, detection, language, transcription or embedding."
NoInputs = Annotated[
    bool, Option("--no-inputs", help="Keep pictures, words and cells of the inputs out of the report.")
]


@dataclass(frozen=True, kw_only=True)
class Shared:
    metrics: Annotated[list[str] | None, Option("--metric", "-m", help="A metric to run. Repeatable.")] = None
    settings: Annotated[list[str] | None, Option("--set", help="A metric's option: sid.noise=0.2. Repeatable.")] = None
    labels: Annotated[Path | None, Option(help="A sheet of ids and classes, or COCO's JSON.")] = None
    columns: Annotated[list[str] | None, Option(help="A sheet's input columns, in the model's order: a,b,c.")] = None
    label: Annotated[list[str] | None, Option(help="The column of a sheet that holds the label, or several.")] = None
    class_map: Annotated[str | None, Option(help=CLASS_MAP_HELP)] = None
    masks: Annotated[Path | None, Option(help=MASKS_HELP)] = None
    mask_coding: Annotated[str | None, Option(help="Where masks disagree: nonzero, void, shades or trimap.")] = None
    concepts: Annotated[Path | None, Option(help="A folder of concept maps, or COCO's JSON.")] = None
    limit: Annotated[int | None, Option(help="Use only so many samples, from all the classes.")] = None
    task: Annotated[str | None, Option(help=TASK_HELP)] = None
    output: Annotated[str | None, Option(help="The model's output that answers, if it has several.")] = None
    axes: Annotated[list[str] | None, Option(help="The roles of the input's axes, as in batch,token,channel.")] = None
    tokenizer: Annotated[str | None, Option(help="A hub name, a folder or a tokenizer.json.")] = None
    sample_rate: Annotated[int | None, Option(help="For a model that takes a waveform: its steps a second.")] = None
    seed: Annotated[int, Option(help="Keys every random draw.")] = 0
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:INDEX.")] = "auto"
    threads: Annotated[int | None, Option(help="Default: one for each core.")] = None
    scheduler: cluster.Scheduler = None
    workers: cluster.Workers = None
    out: a.Out = None
    no_inputs: NoInputs = False
    as_json: a.Json = False

    def asked(self, *default: str) -> dict[str, Any]:
        """The metrics and their options, from -m and --set."""
        chosen: dict[str, Any] = {name: {} for name in a.split(self.metrics) or default}
        for setting in self.settings or []:
            key, equals, text = setting.partition("=")
            metric, dot, option = key.strip().partition(".")
            if not (equals and dot):
                raise Error(f"Write --set {setting} as METRIC.OPTION=VALUE, as in sid.noise=0.2.")
            if metric not in chosen and "default" not in chosen:
                raise Error(
                    f"--set {setting} is for the metric {metric!r}, which is not among those to run. Add -m {metric}."
                )
            chosen.setdefault(metric, {})[option] = _setting(metric, option, text.strip())
        return chosen

    def dataset(self, path: Path, preprocess: str | None = None) -> "kq.Dataset":
        return kq.Dataset.read(
            path,
            labels=self.labels,
            masks=self.masks,
            concepts=self.concepts,
            preprocess=preprocess,
            limit=self.limit,
            columns=a.split(self.columns),
            label=a.split(self.label),
            class_map=self.class_map,
            mask_coding=self.mask_coding,
        )

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `kq.load`."""
        facts = {"task": self.task, "output": self.output, "axes": a.split(self.axes), "tokenizer": self.tokenizer}
        return {"device": self.device, "threads": self.threads, "sample_rate": self.sample_rate, **facts}

    def run(self, call: Callable[..., "kq.Report"], *arguments: Any, **keywords: Any) -> None:
        """Make one of the library's measuring calls, and show its report."""
        with cluster.executor(self.scheduler, self.workers, self.threads) as executor:
            report = call(
                *arguments, **keywords, seed=self.seed, out=self.out, executor=executor, keep_inputs=not self.no_inputs
            )
        a.show(report, self.out, self.as_json)


def with_shared(command: Callable[..., None], without: Container[str] = ()) -> Callable[..., None]:
    """Typer has no groups of options, so it is shown the fields of `Shared` in place of the first parameter."""
    fields = {name: x for name, x in inspect.signature(Shared).parameters.items() if name not in without}
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        shared = Shared(**{name: given.pop(name) for name in fields if name in given})
        command(shared, **given)

    expanded.__signature__ = inspect.Signature([*own, *fields.values()])  # type: ignore[attr-defined]
    return expanded


def _setting(metric: str, name: str, text: str) -> Any:
    """Where the option takes text and not the value that this spells, it stays text: a layer may be named 0."""
    from kq.plugin import hooks

    option, value = hooks.find_metrics([metric])[metric][1].options.get(name), _value_of(text)
    return text if option and option.problem_with(value) and not option.problem_with(text) else value


def _value_of(text: str) -> Any:
    """A number, a truth value, a list, the array in a .npy file, or else the text itself."""
    if text.endswith(".npy"):
        from kq.data.arrays import Mapped

        return Mapped(Path(text))[:]
    try:
        return ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text.lower(), text))
    except (ValueError, SyntaxError):
        return text
