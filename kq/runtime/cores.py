"""Shares this process's cores among tasks and their rows, and stops the work that nobody waits for any more."""

import functools
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")

OWN_GROUPS, ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # version 2 has the first, and version 1 the others

_lock = threading.Lock()
_limits: list[Any] = []  # on numpy's threads, one for each run under way


class Stopped(BaseException):
    """The run is over. Like KeyboardInterrupt, this passes through a metric's `except Exception`."""


def available() -> int:
    """The cores that this process may run on, but no more than its container's quota keeps busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """In cores, for the process's control group and for each one above it."""
    for line in _read(OWN_GROUPS).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                folder = ALL_GROUPS / controllers / level.relative_to("/")
                words = " ".join(_read(folder / name) for name in QUOTA_FILES).split()
                if words and words[0].isdigit():  # no quota is "max" or -1
                    yield int(words[0]) / int(words[1])


def _read(file: Path) -> str:
    with suppress(OSError):
        return file.read_text()
    return ""


@contextmanager
def working(until: threading.Event | None = None) -> Iterator[None]:
    """Count this thread as using a core. Once `until` is set, the next graph that it runs raises Stopped."""
    busy, thread = _busy(os.getpid()), threading.get_ident()
    outermost = thread not in busy
    busy.setdefault(thread, until)
    try:
        yield
    finally:
        if outermost:
            del busy[thread]


@contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """numpy would otherwise use every core from within each thread. The last run to end restores the caller's limit."""
    blas = _blas(len(sys.modules))
    with _lock:
        _limits.append(blas.limit(limits=max(1, min([most, *(library["num_threads"] for library in blas.info())]))))
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()


@functools.lru_cache(maxsize=1)
def _blas(modules: int) -> ThreadpoolController:
    """Finding the libraries is slow, and only an import brings another."""
    return ThreadpoolController().select(user_api="blas")


def check_stop() -> None:
    if (stop := _busy(os.getpid()).get(threading.get_ident())) and stop.is_set():
        raise Stopped


def share(function: Callable[[T], R], items: Iterable[T], threads: int) -> list[R]:
    """Map on this thread, with help from as many others as leave no more than `threads` at work in the process."""
    waiting = deque(enumerate(items))
    if threads == 1 or len(waiting) == 1:
        return [function(item) for _, item in waiting]
    results: list[Any] = [None] * len(waiting)
    busy = _busy(os.getpid())
    helpers: list[Future[None]] = []

    def do_next() -> None:
        try:
            i, item = waiting.popleft()
        except IndexError:
            return
        try:
            results[i] = function(item)
        except BaseException:
            waiting.clear()
            raise

    def help_out(until: threading.Event | None) -> None:
        with working(until):
            while waiting and len(busy) <= threads:
                do_next()

    with working():
        try:
            while waiting:
                for _ in range(min(threads - len(busy), len(waiting) - 1)):
                    helpers.append(pool("rows", threads).submit(help_out, busy[threading.get_ident()]))
                do_next()
        finally:
            waiting.clear()
            started = [helper for helper in helpers if not helper.cancel()]
            until = busy.pop(threading.get_ident())  # while it waits, its core is free for the helpers' own maps
            try:
                wait(started)
            finally:
                busy[threading.get_ident()] = until
    for helper in started:
        helper.result()
    return results


def pool(name: str, threads: int) -> ThreadPoolExecutor:
    with _lock:
        return _pool(name, threads, os.getpid())


# Both caches are keyed on the process too, as a forked child inherits them without their threads.
@functools.cache
def _pool(name: str, threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, thread_name_prefix=f"kq-{name}")


@functools.cache
def _busy(process: int) -> dict[int, threading.Event | None]:
    """The threads at work, each with the event that stops it."""
    return {}
