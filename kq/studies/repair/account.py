"""The report of a repair."""

import platform
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

import kq
from kq import runtime
from kq.errors import listing
from kq.graph.hybrid import Hybrid, Quantiser
from kq.plugin.context import Context
from kq.plugin.result import Array, Estimate, PerSample, Quantity
from kq.plugin.verdict import Verdict
from kq.report import MetricInfo, ModelInfo, Report
from kq.report.tables import counted
from kq.runtime import Program
from kq.studies.repair.ranking import Ranking
from kq.studies.repair.trials import Bench, Trial

NAME = "repair"
TITLE = "The quantised model before and after, on held-out samples. The size is in MB, and the latency in ms."
QUANTITIES = {
    "agreement": Quantity("share of the answers that are the reference's", "", "higher", (0, 1)),
    "severity": Quantity("distance from the reference's answer, as a share of that between two samples", "", "lower"),
    "error": Quantity("error against the labels: for classes, the share of wrong answers", "", "lower"),
    "size": Quantity("the graph and its weights", "MB", "lower", baseline=True),
    "latency": Quantity("processor time for one sample, on one thread", "ms", "lower", baseline=True),
    "effect": Quantity("how far a quantiser alone moves the answer, to first order", "", "lower"),
}
ARRAYS = {
    "ranking": Array("the quantisers, the most harmful first"),
    "nodes_to_exclude": Array("the nodes that are back in float"),
}


@dataclass
class Account:
    """All that a repair has found so far."""

    bench: Bench
    hybrid: Hybrid
    held_out: list[int]
    tolerance: float
    context: Context
    judged: dict[str, tuple[Trial, Program]]
    ranking: Ranking = field(init=False)
    chosen: list[Quantiser] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    was_sought: bool = False
    written: Path | None = None

    def report(self, seed: int, seconds: float) -> Report:
        found = {model: self._estimates(*judged) for model, judged in self.judged.items()}
        rows = [_row(model, name, x) for model, estimates in found.items() for name, x in estimates.items()]
        names = [str(self.hybrid.quantisers[number]) for number in self.ranking.order]
        effects = (PerSample(self.ranking.effects[:, number]).mean() for number in self.ranking.order)
        rows += [_row("quantised", "effect", x, name) for name, x in zip(names, effects, strict=True)]
        arrays = {(model, NAME, "", "severity"): trial.severity for model, (trial, _) in self.judged.items()}
        arrays["quantised", NAME, "", "ranking"] = np.array(names)
        arrays["quantised", NAME, "", "nodes_to_exclude"] = np.array(self.nodes, str)
        verdict = self._verdict(found, names)
        if self.nodes:
            self.context.note(f"To quantise it so with onnxruntime yourself, pass nodes_to_exclude={self.nodes}.")
        quantities = {name: x for name, x in QUANTITIES.items() if any(row["quantity"] == name for row in rows)}
        report = Report(
            rows,
            arrays,
            metrics={NAME: MetricInfo(TITLE, quantities, ARRAYS, {"tolerance": self.tolerance})},
            models={model: ModelInfo([], runtime.Device().provider) for model in self.judged},
            ids=[self.bench.data.ids[i] for i in self.held_out],
            previews=[],
            provenance={
                "seed": seed,
                "samples": len(self.held_out),
                "time": datetime.now(UTC).isoformat(timespec="seconds"),
                "seconds": round(seconds, 2),
                "versions": {"kq": kq.__version__, "onnxruntime": runtime.VERSION, "python": platform.python_version()},
                "failures": [],
                "written": self.written and self.written.name,
                "nodes_to_exclude": self.nodes,
                "requirements": [self._requirement()] if verdict.level == "problem" else [],
            },
            notes=[*self.bench.data.notes, *dict.fromkeys(self.context.notes)],
        )
        report.verdicts = [verdict]
        return report

    def _estimates(self, trial: Trial, program: Program) -> dict[str, Estimate]:
        megabytes = (program.proto.ByteSize() + sum(x.nbytes for x in program.weights.values())) / 1e6
        found = {
            "agreement": _mean(1 - trial.changed),
            "severity": _mean(trial.severity, are_shares=False),
            "error": _mean(trial.errors),
            "size": Estimate(megabytes, megabytes, megabytes, 1),
            "latency": _mean(1000 * trial.seconds, are_shares=False),
        }
        return {name: x for name, x in found.items() if x.n}

    def _requirement(self) -> dict[str, Any]:
        severity = self.judged["quantised"][0].severity.mean()
        return {
            "requirement": f"{NAME}.severity <= {self.tolerance}",
            "met": False,
            "has_verdict": True,  # the user did not write it, so the report opens with the repair's own words
            "detail": f"{severity:.4g} for quantised",
        }

    def _verdict(self, found: dict[str, dict[str, Estimate]], ranked: list[str]) -> Verdict:
        models = [model for model in found if model != "reference"]

        def course(quantity: str, form: str) -> str:
            return " to ".join(format(found[model][quantity].value, form) for model in models)

        verb = "goes from" if self.written else "is"
        agreement = f"agreement {verb} {course('agreement', '.1%')}, and " if "agreement" in found["quantised"] else ""
        evidence = f"On {len(self.held_out)} held-out samples, {agreement}severity {verb} {course('severity', '.3g')}"
        evidence += f", against a tolerance of {self.tolerance:g}."
        is_healthy = self.judged[models[-1]][0].is_healthy(self.tolerance)
        if self.written:
            text = f"Wrote {self.written.name}, with {listing(map(str, self.chosen), most=3)} back in float."
            evidence += f" That is {len(self.chosen)} of {counted(len(ranked), 'quantiser')}."
            size, latency = (found["reference"][name].value for name in ("size", "latency"))
            evidence += f" The size goes from {course('size', '.3g')} MB, and the latency from "
            evidence += f"{course('latency', '.3g')} ms. The reference takes {size:.3g} MB and {latency:.3g} ms."
            step = "" if is_healthy else "Some harm remains: repair again with more samples, or a lower tolerance."
            return Verdict(text, evidence, step, "advice" if is_healthy else "doubt", NAME)
        if is_healthy and not self.was_sought:
            return Verdict("The quantised model needs no repair, so nothing was written.", evidence, "", "fine", NAME)
        evidence += f" The most harmful quantisers are {listing(ranked[:3])}."
        step = "Quantise with more bits, per channel or on other calibration data, or accept a higher tolerance."
        return Verdict("No repair was found, so nothing was written.", evidence, step, "problem", NAME)


def _mean(values: np.ndarray, *, are_shares: bool = True) -> Estimate:
    if are_shares and np.isin(values, (0, 1)).all():
        return Estimate.of_share(values.sum(), len(values))
    estimate = PerSample(values).mean(may_be_counts=False)
    return Estimate(estimate.value, max(0, estimate.low), estimate.high, estimate.n)


def _row(model: str, quantity: str, estimate: Estimate, item: str = "") -> dict[str, Any]:
    return {"model": model, "metric": NAME, "quantity": quantity, "item": item} | asdict(estimate)
