"""The baselines of `success_rate`, `probe` and `gmi`."""

import math
import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.jobs.subjects import STAGES, Job, Subject, pets, scenes
from kq.metrics.gmi.dependence import clouds


@Job(pets, (20, 200), [], "accuracy", 1e-6)
def success_rate(s: Subject) -> float:
    return (s.twin.logits(s.x).argmax(1) == s.labels).float().mean().item()


@Job(scenes, (100, 1000), ["block3"], "bits", 0.1, "scikit-learn")
def probe(s: Subject) -> float:
    """It has no null, which is half of kq's fits. One thread is its quickest."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.preprocessing import scale

    x, labels = scale(s.twin.pooled(s.x, ["block3"])[0]).astype(np.float32), s.labels.numpy()
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        fit = LogisticRegressionCV(scoring="neg_log_loss", refit=False, use_legacy_attributes=False).fit(x, labels)
    entropy = -np.log(np.bincount(labels)[labels] / len(labels)).mean()
    return (entropy + fit.scores_.mean(axis=0).max()) / math.log(2)


@Job(pets, (20, 200), STAGES, "dependency", 0.01)
def gmi(s: Subject) -> float:
    """Prim's method on all the trees at once. The points are kq's own draws, so that the trees are the same."""
    n, rng = len(s.x), np.random.default_rng(0)
    rows = np.argsort(s.ids)[rng.permutation(n)]
    ys, xs = (np.array_split(own.numpy()[rows], 8, axis=1) for own in s.twin.pooled(s.x, STAGES))
    trees, points = zip(*clouds(xs, ys, True, 1, rng), strict=True)
    points = torch.from_numpy(np.array(points, np.float32))
    distances, each = torch.cdist(points, points), torch.arange(len(trees))
    nearest, parents, joined = distances[:, 0], torch.zeros(len(each), n, dtype=int), torch.zeros(len(each), n)
    joined[:, 0] = math.inf
    for _ in range(n - 1):
        newest = (nearest + joined).argmin(1)
        joined[each, newest] = math.inf
        nearer = (offers := distances[each, newest]) + joined < nearest
        nearest, parents = offers.where(nearer, nearest), newest[:, None].where(nearer, parents)
    crossings = ((parents < n // 2) != (torch.arange(n) < n // 2)).sum(1)
    return 1 - 2 / n * crossings[[not is_null for is_null, *_ in trees]].float().mean().item()
