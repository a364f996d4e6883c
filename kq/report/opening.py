"""What a report opens with: the few things that call for a decision."""

from dataclasses import replace

from kq.plugin.verdict import Verdict
from kq.report.changes import Divergence
from kq.report.contents import Contents

MOST_VERDICTS = 5
UNJUDGED = Verdict("None of these metrics gave a verdict.", next_step="Read their numbers below.")


def opening(report: Contents, divergences: list[Divergence]) -> tuple[list[Verdict], list[Verdict]]:
    """The verdicts to lead with, and the rest. Unmet requirements, failed metrics and divergences count among them."""
    found = [
        Verdict(f"The requirement {one['requirement']} is not met.", f"Worst: {one['detail']}.", level="problem")
        for one in report.provenance.get("requirements", ())
        if not one["met"] and not one.get("has_verdict")
    ]
    for metric in report.provenance.get("failures", ()):
        found.append(Verdict(f"{metric} failed.", "The notes give the cause.", "Mend that and run again.", "problem"))
    said = {verdict: verdict for verdict in report.verdicts}
    for divergence in divergences:
        verdict, most = divergence.verdict, ", ".join(change.sample for change in divergence.most)
        evidence = verdict.evidence + f" Changed most: {most}." * bool(most and verdict.level != "fine")
        said[verdict] = replace(verdict, evidence=evidence.strip())
    found = sorted([*found, *said.values()], key=lambda verdict: verdict.rank)
    if calling := sum(verdict.level != "fine" for verdict in found):
        count = min(calling, MOST_VERDICTS)  # a check that passed would only soften them
        return found[:count], found[count:]
    return found[:MOST_VERDICTS] or [UNJUDGED], found[MOST_VERDICTS:]
