"""What metrics declare and return: numbers with their uncertainty and status."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

Status = Literal["ok", "not_converged", "undefined"]
CONFIDENCE = 0.95
# A sample shows less skew than its source has. Three times Edgeworth's term makes up for that in simulations.
SKEW_ALLOWANCE = 3
MILD_SKEW = 1  # up to this, Student's interval holds as it is
FEW_HITS = 2  # Wilson's bound is too bold for so few, and Poisson's takes its place (Brown, Cai and DasGupta, 2001)


@dataclass(frozen=True)
class Quantity:
    """A number that a metric puts in the table.

    `better` is "higher" or "lower". Intervals are held within `bounds`. A `baseline` only shows what chance gives, so
    no finding is drawn from it.
    """

    description: str
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    bounds: tuple[float, float] = (-math.inf, math.inf)
    baseline: bool = False


@dataclass(frozen=True)
class Array:
    """An array that a metric keeps. A `map` has a value for each sample and unit, and is drawn over the input.

    `log` and `highlight` set its colours, `relative_to` names an option to divide it by, and `captions` an array of
    texts. One that `shows_inputs` is left out by `keep_inputs=False`.
    """

    description: str
    map: bool = False
    log: bool = False
    highlight: Literal["high", "low"] = "high"
    relative_to: str = ""
    captions: str = "explained"
    shows_inputs: bool = False


@dataclass(frozen=True)
class Remark:
    """Why a number has its status, and for how many of its samples if it is not for them all."""

    status: Status
    why: str
    count: int = 0
    total: int = 0

    def __str__(self) -> str:
        share = f"{self.count} of {self.total} {self.status.replace('_', ' ')}" * bool(self.count)
        return ": ".join(filter(None, [share, self.why]))


@dataclass(frozen=True)
class Estimate:
    """A row of the table: a value, its 95% interval, and the number of samples behind it."""

    value: float
    low: float
    high: float
    n: int
    status: Status = "ok"
    reason: str = ""
    remarks: tuple[Remark, ...] = ()  # the parts of `reason`, which let a report say each once for many rows

    def within(self, least: float, most: float) -> Self:
        """With the interval held inside the bounds, as far as the value allows."""
        low, high = np.clip([self.low, self.high], min(least, self.value), max(most, self.value))
        return replace(self, value=float(self.value), low=float(low), high=float(high), n=int(self.n))

    def remarked(self, remarks: list[Remark]) -> Self:
        return replace(self, reason="; ".join(map(str, remarks)) or self.reason, remarks=tuple(remarks))

    @classmethod
    def undefined(cls, reason: str, n: int = 0) -> Self:
        """A row without a value, and the reason why."""
        return cls(math.nan, math.nan, math.nan, n, "undefined", reason)

    @classmethod
    def with_error(cls, value: float, error: float, n: int, freedom: float = math.inf) -> Self:
        """From a standard error, by Student's t."""
        half = _student(freedom) * error
        return cls(float(value), float(value - half), float(value + half), n)

    @classmethod
    def of_mean(cls, terms: np.ndarray, least_error: float = 0, *, are_counts: bool = False) -> Self:
        """Student's interval for two or more terms, lengthened on the side to which they are strongly skewed.

        The scatter of counts says nothing of a value too rare to have come up, so theirs leaves room for that.
        """
        n, mean, scatter, t = len(terms), float(terms.mean()), float(terms.std(ddof=1)), _student(len(terms) - 1)
        skew = (((terms - mean) / scatter) ** 3).sum() * n / (n - 1) / (n - 2) if scatter and n > 2 else 0
        shift = (abs(skew) > MILD_SKEW) * SKEW_ALLOWANCE * skew * (2 * t**2 + 1) / (6 * n) * scatter
        half = t * np.fmax(scatter / math.sqrt(n), least_error)
        unseen = cls.of_share(0, n).high * are_counts
        below, above = (float(max(half, half + side * shift, unseen)) for side in (-1, 1))
        return cls(mean, mean - below, mean + above, n)

    @classmethod
    def of_share(cls, hits: float, tries: float, n: int | None = None) -> Self:
        """A proportion, with Wilson's interval. `n` is by default `tries`."""
        from scipy.special import gammaincinv

        if not tries:
            return cls.undefined("there is nothing to count")

        def least(count: float) -> float:
            z = _student(math.inf)
            half = z * math.sqrt(max(0, count * (tries - count)) / tries + z**2 / 4)
            poisson = gammaincinv(count, 1 - CONFIDENCE) if 0 < count <= FEW_HITS else max(count, 0)
            return float(min((count + z**2 / 2 - half) / (tries + z**2), poisson / tries))

        return cls(float(hits / tries), least(hits), 1 - least(tries - hits), n or int(tries))

    @classmethod
    def ratio_of_sums(cls, above: np.ndarray, below: np.ndarray, undefined: str) -> Self:
        """From each sample's two terms. `undefined` is the reason to give if `below` is all 0.

        A sample counts as one draw, however much it adds to the totals.
        """
        if not below.any():
            return cls.undefined(undefined, len(above))
        ratio = float(above.sum() / below.sum())
        if len(above) == 1:
            return cls.with_error(ratio, math.nan, 1)
        left = below.sum() - below
        terms = (above - ratio * below) * (len(above) - 1) / np.where(left != 0, left, below)  # the jackknife's
        found = cls._around(ratio, terms)
        if are_whole(above, below) and ((above >= 0) & (above <= below)).all():  # it is a share, as of pixels
            tries = below.sum()
            if found.low == found.high:  # no scatter shows how far a sample's terms go together, so it counts once
                tries = np.count_nonzero(below)
            share = cls.of_share(ratio * tries, tries)
            return replace(found, low=min(found.low, share.low), high=max(found.high, share.high))
        return found

    @classmethod
    def from_jackknife(cls, value: float, left_out: ArrayLike) -> Self:
        """From the values that it takes with each sample left out in turn."""
        left_out = np.asarray(left_out, float)
        n = len(left_out)
        return cls._around(value, (1 - n) * left_out) if n > 1 else cls.with_error(value, math.nan, n)

    @classmethod
    def from_replicates(cls, value: float, replicates: ArrayLike, n: int) -> Self:
        """From a bootstrap's replicates on `n` samples.

        Their percentiles are moved out as Student's t asks. If the replicates lie to one side of the value, that is
        biased, and the interval also reaches the other way.
        """
        from scipy.special import ndtr

        tail = ndtr(-_student(n - 1) * math.sqrt(n / (n - 1))) if n > 1 else 0
        low, middle, high = np.nanquantile(np.asarray(replicates, float), [tail, 0.5, 1 - tail], method="nearest")
        ends = [value, low, high, *(x - 2 * (middle - value) for x in (low, high) if math.isfinite(middle - value))]
        return cls(float(value), float(min(ends)), float(max(ends)), n)

    @classmethod
    def _around(cls, value: float, terms: np.ndarray) -> Self:
        found = cls.of_mean(terms - terms.mean())
        return cls(float(value), value + found.low - found.value, value + found.high - found.value, found.n)


@dataclass(frozen=True)
class PerSample:
    """One value for each sample, with its standard `error`, and the `reason` if it is NaN or has not converged.

    `bias` is how far the truth may lie above each value, or below if negative.
    """

    values: ArrayLike
    error: ArrayLike = math.nan
    converged: ArrayLike = True
    reason: ArrayLike = ""
    bias: ArrayLike = 0.0

    def columns(self) -> dict[str, np.ndarray]:
        values = np.asarray(self.values, float)
        return {
            name: np.broadcast_to(column, values.shape) for name, column in (vars(self) | {"values": values}).items()
        }

    def mean(self, *, may_be_counts: bool = True) -> Estimate:
        """The mean of the defined values, as a `kq.Estimate`.

        Its interval comes from their scatter, which includes their own errors.
        """
        values, error, converged, reason, bias = self.columns().values()
        defined = np.isfinite(values)
        n = int(defined.sum())
        groups: dict[Status, np.ndarray] = {"undefined": ~defined, "not_converged": defined & ~converged.astype(bool)}
        remarks = [
            Remark(status, why, count, len(values))
            for status, concerned in groups.items()
            for why, count in Counter(reason[concerned].tolist()).most_common()
        ]
        if not n:
            return Estimate.undefined("there are no samples").remarked(remarks)
        kept, own = values[defined], float(np.sqrt(np.mean(error[defined] ** 2) / n))
        if n == 1:
            estimate = Estimate.with_error(kept[0], own, n)
            remarks += [Remark("ok", "one sample gives no interval")] if math.isnan(own) else []
        else:
            estimate = Estimate.of_mean(kept, own, are_counts=may_be_counts and are_whole(kept))
        lean = float(np.nan_to_num(bias[defined]).mean())
        estimate = replace(estimate, low=estimate.low + min(lean, 0), high=estimate.high + max(lean, 0))
        return replace(estimate, status="ok" if converged[defined].all() else "not_converged").remarked(remarks)


def paired_difference(
    own: np.ndarray, theirs: np.ndarray, bounds: tuple[float, float] = (-math.inf, math.inf), *, is_exact: bool = False
) -> Estimate:
    """The mean of the samples' differences. `is_exact` says that equal counts are equal by necessity, not by luck."""
    each = PerSample(np.subtract(own, theirs, dtype=float), reason="one of the two values is undefined")
    span = bounds[1] - bounds[0]
    found = each.mean(may_be_counts=not is_exact and are_whole(own, theirs))
    if not is_exact and found.n > 1 and are_hits(own, theirs):
        found = _of_hits(found, *(int(np.equal(each.values, side).sum()) for side in (1, -1)))
    return found.within(-span, span)


def _of_hits(found: Estimate, wins: int, losses: int) -> Estimate:
    """Joins the intervals of the shares that are won and lost, as Zou and Donner (2008) do."""
    won, lost = Estimate.of_share(wins, found.n), Estimate.of_share(losses, found.n)
    opposed = wins * losses and math.sqrt(wins * losses / (found.n - wins) / (found.n - losses))

    def joined(a: float, b: float) -> float:
        return math.sqrt(a * a + b * b + 2 * opposed * a * b)

    below, above = (
        joined(won.value - won.low, lost.high - lost.value),
        joined(won.high - won.value, lost.value - lost.low),
    )
    return replace(found, low=found.value - below, high=found.value + above)


def are_hits(*arrays: np.ndarray) -> bool:
    return all(np.isin(x[np.isfinite(x)], (0, 1)).all() for x in arrays)


def are_whole(*arrays: np.ndarray) -> bool:
    return all((x[np.isfinite(x)] % 1 == 0).all() for x in arrays)


def _student(freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(min(freedom, 1e9), (1 + CONFIDENCE) / 2))
