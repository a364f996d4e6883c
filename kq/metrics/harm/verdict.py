"""Says whether a copy is healthy, and if it is not, where its harm begins."""

from typing import Any

import numpy as np

import kq

MATTERS = 0.2  # a block must add this share of the whole harm to be named as its beginning
MANY = 0.2  # so many changed answers are never healthy, however close the calls were
SCALE = "1 is as wrong as another sample's answer"
NEXT_STEP = "If it is quantised, `kq repair` puts the harmful parts back in float. Otherwise check the weights there."


def verdict_on(report: kq.Report, copy: str, reference: str, tolerance: float) -> kq.Verdict | None:
    table = report.table[(report.table["metric"] == "harm") & (report.table["model"] == copy)]
    rows: dict[tuple[str, str], Any] = {(row.layer, row.quantity): row for row in table.itertuples()}
    if not table["versus"].any():
        return None

    def curve(quantity: str) -> dict[str, float]:
        """By layer. Values that are not finite are the worst harm of all."""
        arrays = {layer: report.arrays.get((copy, "harm", layer, name)) for layer, name in rows if name == quantity}
        return {layer: float(np.nan_to_num(x.mean(), nan=np.inf)) for layer, x in arrays.items() if x is not None}

    if (total := curve("distance").get("")) is None:
        errors = {layer: 10 ** (-row.value / 10) for (layer, name), row in rows.items() if name == "sqnr" and row.n}
        return _on_features(copy, reference, errors, rows["", "distance"].reason, tolerance)
    so_far, severity, changed = curve("harm"), rows["", "severity"], rows["", "changed"]
    layers = [layer for layer, name in rows if name == "harm"]
    is_copy = 2 * len(so_far) > len(layers)
    size = f"{changed.value:.0%} of {changed.n} answers change [{changed.low:.0%}, {changed.high:.0%}]. " * bool(
        changed.n
    )
    if np.isinf(total):
        size += "Some of its answers are not finite."
    else:
        size += f"The severity is {severity.value:.3g} ({SCALE}), against a tolerance of {tolerance:g}."
    is_hurt = np.isinf(total) or severity.value > tolerance or changed.low > MANY
    if not is_copy:
        text = f"{copy} answers {'otherwise than' if is_hurt else 'much as'} {reference} does."
        why = next((row.reason for (_, name), row in rows.items() if name == "harm" and not row.n), "no layers pair")
        return kq.Verdict(text, f"{size} No block can be named: {why}.", level="advice", compared=copy)
    if not is_hurt:
        text = f"{copy} is a healthy copy of {reference}."
        size += " Those that change were close calls." * bool(changed.value > 0)
        return kq.Verdict(text, size if total else "Its answers are identical.", level="fine", compared=copy)

    # Harm that later layers undo, as when two scales cancel, is none.
    lasting = np.minimum.accumulate([total, *reversed(so_far.values())])[::-1]
    is_plain = np.isinf(total) or severity.value > 2 * tolerance or changed.low > MANY
    if not is_plain and np.diff([0, *lasting]).max() < total / 2:
        text = f"{copy} drifts a little from {reference}, in no one block."
        return kq.Verdict(text, size, "Check its score on labelled data.", "doubt", compared=copy)
    if not (onset := _onset(dict(zip([*so_far, ""], lasting, strict=True)))):
        text = f"{copy} diverges from {reference} after {[*so_far][-1]}."
        return kq.Verdict(text, size, "Add later layers to find the place.", "problem", compared=copy)
    text = f"{copy} first diverges from {reference} at {onset}."
    if np.isfinite(total):
        rises = dict(zip(so_far, np.diff([0, *lasting]) / total, strict=False))
        worst = max(rises, key=rises.__getitem__)
        size += (
            f" {onset} adds {rises[onset]:.0%} of that" + f", and {worst} {rises[worst]:.0%}" * (worst != onset) + "."
        )
    if (place := layers.index(onset)) and layers[place - 1] not in so_far:
        size += f" The harm at {layers[place - 1]} is undefined, so it may begin earlier."
    return kq.Verdict(text, size, NEXT_STEP, "problem" if is_plain else "doubt", compared=copy, onset=onset)


def _onset(so_far: dict[str, float]) -> str:
    """The first layer that adds much. Where the harm grows little by little, the first by which much has built up."""
    values = np.array([*so_far.values()])
    with np.errstate(invalid="ignore"):
        sudden, built_up = (x >= MATTERS * values.max() for x in (np.diff([0, *values]), values))
    return [*so_far][(sudden if sudden.any() else built_up).argmax()]


def _on_features(copy: str, reference: str, errors: dict[str, float], why: str, tolerance: float) -> kq.Verdict:
    """Without answers to compare, only the layers' own errors are left."""
    evidence = f"Their answers cannot be compared: {why.rstrip('.')}."
    if not errors:
        return kq.Verdict(f"The harm of {copy} cannot be judged.", evidence, level="advice", compared=copy)
    if max(errors.values()) <= tolerance:
        return kq.Verdict(f"{copy} keeps the features of {reference}.", evidence, level="advice", compared=copy)
    onset = _onset(errors)
    evidence = f"There, the error has {errors[onset]:.1%} of the features' power. {evidence}"
    text = f"The features of {copy} first diverge from those of {reference} at {onset}."
    return kq.Verdict(text, evidence, level="doubt", compared=copy, onset=onset)
