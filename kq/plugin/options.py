"""A metric's options: read from its function's keywords, shared among metrics, and checked by pydantic."""

import dataclasses
import inspect
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np

from kq.errors import Error, listing, unknown
from kq.plugin.context import Context

if TYPE_CHECKING:
    from kq.data import Samples
    from kq.model import Model


@dataclass(frozen=True)
class Range:
    """The values that an option allows, as in `Annotated[float, kq.Range(above=0, at_most=1)]`.

    `kq.Positive` is a float above 0, and `kq.Count` a whole number from 1.
    """

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    __is_annotated_types_grouped_metadata__ = True  # pydantic reads the limits from __iter__

    def __iter__(self) -> Iterator[object]:
        from annotated_types import Interval, Predicate

        yield from Interval(gt=self.above, ge=self.at_least, lt=self.below, le=self.at_most)
        yield Predicate(math.isfinite)


Positive = Annotated[float, Range(above=0)]
Count = Annotated[int, Range(at_least=1)]


class Options:
    """The base of a dataclass of options. A value given to one metric that takes it reaches the others too."""

    def resolve(self, model: "Model", data: "Samples", layers: list[str], context: Context) -> Self:
        """Fill in what depends on the model and the data, and refuse what cannot be done. It runs before any work."""
        return self

    def batch_size(self, model: "Model", data: "Samples", usual: int) -> int:
        """How many samples a batch should hold, where one pass is quickest on `usual`."""
        return usual


@dataclass(frozen=True)
class Option:
    default: Any
    annotation: Any
    group: str = ""  # the keyword whose dataclass it is a field of
    shared_by: type | None = None  # the `Options` class that declares it

    def problem_with(self, value: Any) -> str:
        """What the value should be, or "" if it is allowed."""
        import pydantic

        checker = pydantic.TypeAdapter(tuple[self.annotation], config={"arbitrary_types_allowed": True, "strict": True})  # type: ignore[name-defined]
        value = value.item() if isinstance(value, np.generic) else value
        is_inf = isinstance(value, float) and value == math.inf
        other_form = np.array(value, object) if isinstance(value, list | tuple) else "inf" if is_inf else None
        for form in [value] if other_form is None else [other_form, value]:
            try:
                checker.validate_python((form,))
                return ""
            except pydantic.ValidationError as error:
                wanted = [problem["msg"].removeprefix("Input should be ") for problem in error.errors()]
        return ", or ".join(dict.fromkeys(wanted)).replace("Predicate 'isfinite' failed", "finite")


def declared(function: Callable[..., Any]) -> dict[str, Option]:
    """The keyword-only parameters. One whose default is a dataclass stands for that class's fields."""
    options: dict[str, Option] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        if parameter.kind is not parameter.KEYWORD_ONLY:
            continue
        if not dataclasses.is_dataclass(default):
            options[name] = Option(default, _hints(function).get(name, Any))
            continue
        hints, bases = _hints(type(default)), [kind for kind in type(default).__mro__ if issubclass(kind, Options)]
        for field in dataclasses.fields(default):
            owner = next((kind for kind in bases if field.name in inspect.get_annotations(kind)), None)
            options[field.name] = Option(getattr(default, field.name), hints.get(field.name, Any), name, owner)
    return options


def shared(options: Mapping[str, Mapping[str, Option]], given: Mapping[str, Mapping[str, Any]], metric: str) -> dict:
    """What `metric` takes over from the other metrics, as it has no value of its own. The mappings are by metric."""
    taken = {}
    for name, option in options[metric].items():
        if option.shared_by and name not in given[metric]:
            donors = [x for x in given if name in given[x] and options[x][name].shared_by is option.shared_by]
            if any(not np.array_equal(given[donors[0]][name], given[x][name]) for x in donors):
                raise Error(f"{listing(donors)} differ in {name!r}, which {metric} shares. Set {metric}.{name} too.")
            if donors:
                taken[name] = given[donors[0]][name]
    return taken


def check(metric: str, options: Mapping[str, Option], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name not in options:
            raise unknown(f"option of {metric},", name, options, "`kq metrics` lists the options.")
        if problem := options[name].problem_with(value):
            raise Error(f"{metric}.{name} must be {problem}, not {value!r}.")


def bind(metric: str, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The function's keywords: the given options over the defaults."""
    keywords: dict[str, Any] = {}
    for name, option in declared(function).items():
        value = given.get(name, option.default)
        if value is inspect.Parameter.empty:
            raise Error(
                f"{metric} needs its option {name!r}. Set it as {{{metric!r}: {{{name!r}: ...}}}}, or with --set."
            )
        if option.group:
            group = keywords.get(option.group, inspect.signature(function).parameters[option.group].default)
            keywords[option.group] = dataclasses.replace(group, **{name: value})
        else:
            keywords[name] = value
    return keywords


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except NameError:  # a type that is imported for checkers only
        return {}
