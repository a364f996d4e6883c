"""What `every_metric` races: for each metric a model, two numbers of samples, and a baseline for the same answer.

A baseline is batched PyTorch, or a library where that is quicker. It runs the network, but gives no intervals.
"""

from benchmarks.jobs import attribution, core, generalization, net2vec, regional_points, ru, similarity
from benchmarks.jobs.subjects import JOBS, Job, Subject

__all__ = [
    "JOBS",
    "Job",
    "Subject",
    "attribution",
    "core",
    "generalization",
    "net2vec",
    "regional_points",
    "ru",
    "similarity",
]
