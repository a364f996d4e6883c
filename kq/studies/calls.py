"""The calls that users start from. Each is a loop over a `Study`."""

from collections.abc import Iterable, Mapping
from typing import Any

from kq import engine
from kq.data import Dataset
from kq.errors import Error, listing
from kq.model import Model, load, rebuilt
from kq.report import Report
from kq.studies.naming import by_name, check_names, concerning, in_order
from kq.studies.pairing import Layers
from kq.studies.requirements import Requirement, gated_metrics
from kq.studies.study import Folder, Study, as_dataset

OVER_TRAINING = ("knowledge_points", "learning")
KEPT_BYTES = 2**27  # of the checkpoints that were loaded to be checked. The rest are loaded again
NODE_BYTES = 20_000  # a guess at what a node and its traces take


def measure(
    model: Any,
    data: Any,
    metrics: engine.Metrics = None,
    *,
    layers: Layers = None,
    seed: int = 0,
    out: Folder | None = None,
    executor: Any = None,
    keep_inputs: bool = True,
) -> Report:
    """Measure a model on some data: by default, with the metrics that the two support. `kq.Study` has the keywords."""
    study = Study(data, metrics, layers=layers, seed=seed, out=out, executor=executor, keep_inputs=keep_inputs)
    if names := [name for name, metric in study.metrics.items() if metric.is_sequential]:
        raise Error(f"{names[0]} follows a training run. Give the checkpoints to kq.timeline, or to `kq timeline`.")
    loaded = load(model)
    return study.add(loaded.name, loaded).report()


def compare(
    models: Mapping[str, Any] | Iterable[Any],
    data: Any,
    metrics: engine.Metrics = None,
    *,
    layers: Layers | Mapping[str, Layers] = None,
    seed: int = 0,
    out: Folder | None = None,
    executor: Any = None,
    keep_inputs: bool = True,
    preprocess: Any = None,
    require: str | Iterable[str] = (),
) -> Report:
    """Send the same samples and noise through several models, and set each against the first.

    `models` is a list or a dict by name, and `layers`, `data` and `preprocess` may be such dicts too. `require` takes
    thresholds, as in "sid.sigma_agreement >= 0.9".
    """
    sources = by_name(models)
    if len(sources) < 2:
        raise Error("A comparison needs two or more models. For one, use measure.")
    check_names("layers", layers if isinstance(layers, Mapping) else (), sources)
    datasets = _datasets(list(sources), data, preprocess)
    texts = [require] if isinstance(require, str) else list(require)
    study = Study(
        next(iter(datasets.values())),
        [engine.DEFAULT, *gated_metrics(texts)] if metrics is None else metrics,
        layers=layers,
        seed=seed,
        out=out,
        executor=executor,
        keep_inputs=keep_inputs,
    )
    requirements = [Requirement.parse(x, study.metrics) for x in texts]
    jobs: list[engine.Job] = []
    for name, source in sources.items():
        with concerning(name):
            model = rebuilt(load(source))  # a copy, whose compiled graphs go when its job ends
            jobs.append(study.plan(name, model, after=jobs[-1] if jobs else None, data=datasets[name]))
    for requirement in requirements:
        requirement.check_layer(jobs[0].layers_for(study.metrics[requirement.metric]))
    while jobs:
        study.run(jobs.pop(0))
    report = study.gather()
    if requirements:
        report.provenance["requirements"] = [requirement.judge(report, study.partners) for requirement in requirements]
    if out is not None:
        report.save(out)
    return report


def timeline(
    checkpoints: Any,
    data: Any,
    metrics: engine.Metrics = OVER_TRAINING,
    *,
    layers: Layers = None,
    seed: int = 0,
    out: Folder | None = None,
    executor: Any = None,
    keep_inputs: bool = True,
    device: str = "auto",
    threads: int | None = None,
    **facts: Any,
) -> Report:
    """Follow any metrics across a training run.

    `checkpoints` is a folder, a list or a dict by name, and should start with the untrained network. Large files are
    loaded one at a time. Further keywords go to `kq.load`.
    """
    sources = in_order(checkpoints)
    study = Study(
        data, metrics, layers=layers, seed=seed, out=out, executor=executor, keep_inputs=keep_inputs, differences=False
    )

    def loaded(name: str) -> Model:
        with concerning(name):
            return rebuilt(load(sources[name], device=device, threads=threads, **facts))

    first, *others = sources
    kept = {first: (start := loaded(first))}
    room = KEPT_BYTES // (
        sum(x.nbytes for x in start.weights.values()) + NODE_BYTES * len(start.compiler.network.nodes)
    )
    for name in others:
        if cause := _misfit(model := loaded(name), start):
            raise Error(
                f"The weights of {name!r} do not line up with those of {first!r}: {cause}. Give checkpoints of one "
                "network, all exported in one way; kq.export keeps every weight under its own name."
            )
        if len(kept) <= room:
            kept[name] = model
        del model
        start.compiler.collect()
    del start
    for name in sources:
        model = kept.pop(name) if name in kept else loaded(name)
        with concerning(name):
            study.add(name, model)
    return study.report()


def _datasets(names: list[str], data: Any, preprocess: Any) -> dict[str, Dataset]:
    # Any other dict holds the arrays of a model with several inputs.
    if isinstance(data, Mapping) and (set(data) == set(names) or any(isinstance(x, Dataset) for x in data.values())):
        check_names("data", data, names)
        if lacking := [name for name in names if name not in data]:
            raise Error(f"There is no data for {listing(lacking)}. Give one data set for all the models, or one each.")
        once = {id(x): as_dataset(x) for x in {id(x): x for x in data.values()}.values()}  # a loader may shuffle
        datasets = {name: once[id(data[name])] for name in names}
    else:
        datasets = dict.fromkeys(names, as_dataset(data))
    choices = preprocess if isinstance(preprocess, Mapping) else dict.fromkeys(names, preprocess)
    check_names("preprocessing", choices, names)
    for name, choice in choices.items():
        if choice is not None:
            datasets[name] = datasets[name].with_preprocess(choice)
    return datasets


def _misfit(model: Model, first: Model) -> str:
    """How a model's weights fail to line up with the first checkpoint's, or ""."""
    own, expected = ({name: x.weights[name] for name in x.trainable or x.weights} for x in (model, first))
    if lacking := [name for name in expected if name not in own]:
        return f"it lacks {listing(lacking, most=3)}"
    if extra := [name for name in own if name not in expected]:
        return f"it also has {listing(extra, most=3)}"
    odd = (name for name in own if own[name].shape != expected[name].shape)
    return next((f"{name!r} has the shape {own[name].shape}, not {expected[name].shape}" for name in odd), "")
