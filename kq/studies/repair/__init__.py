"""Mends a quantised model: ranks its quantisers, and puts the few that do the harm back in float."""

import logging
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from kq import convert, fitting
from kq.convert.files import refuse_foreign
from kq.errors import Error, listing
from kq.graph import load as graphs
from kq.graph.hybrid import Hybrid
from kq.model import Model, load
from kq.plugin.context import Context
from kq.report import Report
from kq.runtime import Program
from kq.runtime.plain import plain_session
from kq.studies.repair.account import Account
from kq.studies.repair.ranking import rank
from kq.studies.repair.search import Chooser, parts_of
from kq.studies.repair.trials import Bench, runner
from kq.studies.study import as_dataset

log = logging.getLogger("kq")
RANKED_SAMPLES = 32
FEWEST_SAMPLES = 4
MARGIN = 0.75  # of the tolerance, to aim at. A choice always looks better on the samples that made it
ATTEMPTS = 3
SECOND_LOOK = (
    "A smaller repair missed the tolerance on the held-out samples, so kq chose again. That makes their figures a "
    "little optimistic."
)


def repair(
    reference: Any,
    quantised: str | os.PathLike[str] | onnx.ModelProto,
    data: Any,
    *,
    out: str | os.PathLike[str],
    tolerance: float = 0.01,
    samples: int = 256,
    seed: int = 0,
    overwrite: bool = False,
    **facts: Any,
) -> Report:
    """Write the quantised model to the file `out`, with its harmful parts back in float.

    `tolerance` is the `severity` of `harm` to get below. Of at most `samples` samples, half choose the parts and half
    judge the result. Where no repair is needed or found, nothing is written. Further keywords go to `kq.load`.
    """
    started, out, context = time.monotonic(), Path(out), Context()
    _check(out, [reference, quantised], tolerance, samples, overwrite)
    model = load(reference, **facts)
    prepared = as_dataset(data).prepare(model.signature, model.device.threads)
    if "loss" not in (model := model.given(prepared)).task.offers:
        raise Error(f"A repair needs answers that can be compared. {getattr(model.task, 'why', '')}")
    if len(prepared) < FEWEST_SAMPLES:
        raise Error(f"A repair needs at least {FEWEST_SAMPLES} samples, and the data has {len(prepared)}.")
    order = fitting.shuffled(prepared.ids, seed)[:samples].tolist()
    choosing, held_out = order[: len(order) // 2], order[len(order) // 2 :]

    original, broken = _programs(reference, model, quantised)
    bench = Bench(model, prepared, original, broken)
    hybrid = Hybrid(original, broken, bench.feeds(prepared.batch(choosing[:1])))
    if not hybrid.quantisers:
        raise Error(
            "The second model has no quantised part. Give the float model first, and its quantised copy second."
        )
    bench.learn(choosing)
    account = Account(bench, hybrid, held_out, tolerance, context, {"reference": (bench.learn(held_out), original)})
    run = runner(broken)
    before = bench.trial(run, choosing, give_up=tolerance)
    account.judged["quantised"] = bench.trial(run, held_out), broken

    log.info(f"Ranking {len(hybrid.quantisers)} quantisers")
    groups = sorted(prepared.groups(len(choosing), choosing), key=len, reverse=True)  # each shape has its own graph
    ranked = [i for group in groups for i in group][:RANKED_SAMPLES]
    account.ranking = rank(hybrid, bench, run, ranked, seed, context)
    del run
    if not (before.is_healthy(tolerance) and account.judged["quantised"][0].is_healthy(tolerance)):
        account.was_sought = True
        suspects = [hybrid.quantisers[number] for number in account.ranking.suspects]
        _mend(account, Chooser(hybrid, bench, suspects, choosing), MARGIN * min(tolerance, before.severity.mean()))
        if account.chosen:
            convert.save(account.judged["repaired"][1].to_model(), out, overwrite=overwrite)
            account.written = out
    return account.report(seed, time.monotonic() - started)


def _check(out: Path, inputs: list[Any], tolerance: float, samples: int, overwrite: bool) -> None:
    if not isinstance(inputs[1], str | os.PathLike | onnx.ModelProto):
        raise Error("The quantised model must be an .onnx file or an onnx.ModelProto, as its own nodes are kept.")
    if not tolerance > 0 or samples < FEWEST_SAMPLES:
        raise Error(f"The tolerance must be above 0, and samples at least {FEWEST_SAMPLES}.")
    if out.is_dir():
        raise Error(f"{out} is a folder. Name the repaired file, as in {out / 'repaired.onnx'}.")
    paths = [Path(x) for x in inputs if isinstance(x, str | os.PathLike)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in paths):
        raise Error(f"{out} is one of the two models, which a repair never changes. Choose another file.")
    if not overwrite:
        refuse_foreign(out)


def _programs(reference: Any, model: Model, quantised: Any) -> tuple[Program, Program]:
    """Both as they were written, at one opset."""
    is_file = isinstance(reference, str | os.PathLike) and Path(reference).suffix == ".onnx"
    is_onnx = is_file or isinstance(reference, onnx.ModelProto)
    pair = (
        graphs.as_written(reference) if is_onnx else model.compiler.network.model.clone(),
        graphs.as_written(quantised),
    )
    own, theirs = ([str(x.name) for x in one.graph.inputs] for one in reversed(pair))
    if len(own) != len(theirs) or (len(own) > 1 and set(own) != set(theirs)):
        raise Error(f"The quantised model takes {listing(own)}, and the reference {listing(theirs)}. They must agree.")
    if own != theirs and len(own) == 1:
        pair[0].graph.inputs[0].name = own[0]
    opset = max(one.opset_imports[""] for one in pair)
    original, broken = (Program.of(graphs.raise_opset(x, opset) if x.opset_imports[""] < opset else x) for x in pair)
    return original, broken


def _mend(account: Account, chooser: Chooser, aim: float) -> None:
    """Each choice is judged as a file, in plain onnxruntime, on the held-out samples. A miss lowers the aim."""
    best, tolerance = account.judged["quantised"][0].severity.mean() / 2, account.tolerance
    for attempt in range(ATTEMPTS):
        if not (chosen := chooser.choose(aim)):
            return
        program = account.hybrid.program(parts := parts_of(chosen))
        with TemporaryDirectory() as scratch:
            convert.save(program.to_model(), draft := Path(scratch, "draft.onnx"))
            after = account.bench.trial(plain_session(draft), account.held_out)
        severity = after.severity.mean()
        if after.is_healthy(tolerance) or severity < best:
            best, account.judged["repaired"] = severity, (after, program)
            account.chosen, account.nodes = chosen, account.hybrid.node_names(parts)
            if attempt:
                account.context.note(SECOND_LOOK)
        if after.is_healthy(tolerance):
            return
        aim = MARGIN * chooser.severity(chosen) * min(1, tolerance / (severity or tolerance))
