"""The contract between a metric and the engine."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

from kq.errors import Error, unknown
from kq.plugin import options
from kq.plugin.result import Array, Quantity

Need = Literal[
    "labels", "masks", "concepts", "images", "tokens", "classifier", "spatial layers", "gradients", "features",
    "score", "errors", "loss", "explanation", "weight gradients",
]  # fmt: skip
Stage = TypeVar("Stage", bound=Callable[..., Any])

_ALWAYS = {"model", "data", "seed", "context", "previous"}
_PAIR = {"other", "other_data", "other_layers", "other_features", "cuts"}
ARGUMENTS = {
    "check": _ALWAYS | {"layers"},
    "fit": _ALWAYS | {"layer", "layers", "features"},
    "measure": _ALWAYS | _PAIR | {"batch", "layer", "layers", "features", "fitted"},
    "summary": _ALWAYS | {"layer", "layers", "features", "fitted", "values"},
    "across": _ALWAYS | {"layer", "layers", "report"},
    "verdicts": {"report"},
}


@dataclass(eq=False)
class Metric:
    """What `kq.metric` returns. Its decorators add stages, which take arguments by name as the metric does."""

    name: str
    title: str
    quantities: dict[str, Quantity]
    arrays: dict[str, Array]
    needs: tuple[Need, ...]
    citation: str
    version: int
    uses: tuple[str, ...] = ()
    default_passes: int = 0
    stages: dict[str, Callable[..., Any]] = field(default_factory=dict, repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.stages["measure"](*args, **kwargs)

    def check(self, function: Stage) -> Stage:
        """Add a stage that runs before any long work, and raises `kq.Error` to refuse the request."""
        return self._add("check", function)

    def fit(self, function: Stage) -> Stage:
        """Add a stage that learns from the whole data set first. Later stages get what it returns as `fitted`."""
        return self._add("fit", function)

    def summary(self, function: Stage) -> Stage:
        """Add a stage that gets all the samples' results as `values`, and returns more results."""
        return self._add("summary", function)

    def across(self, function: Stage) -> Stage:
        """Add a stage that gets all the models so far as `report`. Its results are listed under the last model."""
        return self._add("across", function)

    def verdicts(self, function: Stage) -> Stage:
        """Add a stage that reads the finished `report`, and yields each `kq.Verdict` that the results support."""
        return self._add("verdicts", function)

    @property
    def is_sequential(self) -> bool:
        """Whether it sets each model against the one before."""
        return any(self.takes("previous", stage) for stage in self.stages)

    @property
    def options(self) -> dict[str, options.Option]:
        return options.declared(self.stages["measure"])

    @property
    def is_pairwise(self) -> bool:
        return any(map(self.takes, _PAIR))

    def takes(self, argument: str, stage: str = "measure") -> bool:
        return stage in self.stages and argument in _parameters(self.stages[stage])

    def run(self, stage: str, keywords: Mapping[str, Any], **arguments: Any) -> Any:
        """Call a stage with what it names of `arguments` and of the options."""
        if stage not in self.stages:
            return None
        available = {**keywords, **arguments}
        return self.stages[stage](**{name: available[name] for name in _parameters(self.stages[stage])})

    def _add(self, stage: str, function: Stage) -> Stage:
        self.stages[stage] = function
        keywords = {option.group or name for name, option in self.options.items()}
        for name in _parameters(function):
            if name not in ARGUMENTS[stage] | keywords:
                remedy = "Options come after a * in the metric's own function."
                raise unknown(f"argument of {function.__name__},", name, sorted(ARGUMENTS[stage] | keywords), remedy)
        if self.takes("batch") and (self.takes("features") or self.is_pairwise):
            raise Error(f"{self.name} takes a batch, so it cannot take features or another model. Take data instead.")
        return function


@functools.lru_cache(maxsize=256)
def _parameters(stage: Stage) -> tuple[str, ...]:
    return tuple(inspect.signature(stage).parameters)


def metric(
    *,
    quantities: Mapping[str, str | Quantity],
    arrays: Mapping[str, str | Array] | None = None,
    needs: Iterable[Need] = (),
    uses: Iterable[str] = (),
    default_passes: int = 0,
    citation: str = "",
    version: int = 1,
    name: str | None = None,
) -> Callable[[Callable[..., Any]], Metric]:
    """Make a metric from a function, whose docstring's first line is its title.

    `quantities` and `arrays` declare its results, each with a description, a `kq.Quantity` or a `kq.Array`. `needs` are
    checked before any work. They may be `labels`, `masks`, `concepts`, `images`, `tokens`, `gradients`, `weight
    gradients`, `spatial layers` and `features`, or of the task `classifier`, `score`, `errors`, `loss` and
    `explanation`. `uses` names the metrics that its `across` stage reads. `default_passes`, its cost in forward passes
    a sample, makes it run when no metric is named.
    """
    needs = (needs,) if isinstance(needs, str) else tuple(needs)  # type: ignore[assignment]
    for need in needs:
        if need not in get_args(Need):
            raise unknown("need", need, get_args(Need))

    def make(function: Callable[..., Any]) -> Metric:
        made = Metric(
            name=name or function.__name__,
            title=(inspect.getdoc(function) or "").partition("\n")[0],
            quantities={key: Quantity(x) if isinstance(x, str) else x for key, x in quantities.items()},
            arrays={key: Array(x) if isinstance(x, str) else x for key, x in (arrays or {}).items()},
            needs=tuple(needs),
            citation=citation,
            version=version,
            default_passes=default_passes,
            uses=(uses,) if isinstance(uses, str) else tuple(uses),
        )
        made._add("measure", function)
        return made

    return make
