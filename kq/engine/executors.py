"""Where tasks run."""

import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from kq.engine.progress import Load, Progress
from kq.errors import Error
from kq.runtime import Device, cores

T = TypeVar("T")
Arguments = tuple[Any, ...]
PATIENCE_SECONDS = 1.0  # how long to wait for a result before looking for new workers


class Place(Protocol):
    """Runs one function on many arguments."""

    def slots(self) -> int:
        """How many tasks run at once."""

    def submit(self, arguments: Arguments, again: bool = False) -> Any:
        """A future."""

    def results(self, futures: list[Any]) -> list[tuple[Any, float] | None]:
        """Each finished task's result and seconds, or None if it must be submitted again."""

    def close(self) -> None: ...


class Threads:
    """Threads of this process: its own, or the user's."""

    def __init__(self, executor: ThreadPoolExecutor | None, function: Callable[..., Any], threads: int) -> None:
        self._own, self._function = executor is None, function
        self._executor = executor or ThreadPoolExecutor(threads, thread_name_prefix="kq-task")
        self._stop = threading.Event()

    def slots(self) -> int:
        return self._executor._max_workers

    def submit(self, arguments: Arguments, again: bool = False) -> Any:
        return self._executor.submit(self._run, arguments)

    def results(self, futures: list[Any]) -> list[tuple[Any, float] | None]:
        return [future.result() for future in futures]

    def close(self) -> None:
        self._stop.set()
        if self._own:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _run(self, arguments: Arguments) -> tuple[Any, float]:
        start = time.monotonic()
        with cores.working(until=self._stop):
            return self._function(*arguments), time.monotonic() - start


class Workers:
    """This machine's threads, the user's executor, or a Dask client."""

    def __init__(self, threads: int, executor: Any = None) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise Error(f"executor must be a distributed.Client or a concurrent.futures executor, not {executor!r}.")
        self._threads, self._executor = threads, executor
        self.are_remote = not isinstance(executor, ThreadPoolExecutor | None)

    def run(
        self,
        title: str,
        function: Callable[..., Any],
        device: Device,
        loads: Mapping[T, Load],
        arguments: Callable[[T], Arguments | None],
    ) -> Iterator[list[tuple[T, Any]]]:
        """Call `function` for each task, and give out the tasks with their results in bursts, as they finish.

        Only a few are under way at a time, so memory does not grow with their number. A task's `arguments` are asked
        for when its turn comes, and None drops it.
        """
        if not loads:
            return
        progress = Progress(title, loads.values())

        def given(task: T) -> Arguments | None:
            own = arguments(task)
            return own if own is None or self.are_remote else (loads[task], *own)

        # Samples for other processes are read here, on all threads.
        prepare = partial(cores.share, given, threads=device.threads if self.are_remote else 1)
        call = function if self.are_remote else partial(progress.watch, function)
        with progress, self._place(call, device, len(loads)) as place:
            progress.slots = place.slots()
            for burst in _bursts(place, iter(loads), prepare):
                progress.slots = place.slots()
                for task, _, seconds in burst:
                    progress.advance(loads[task], seconds)
                yield [(task, result) for task, result, _ in burst]

    @contextmanager
    def _place(self, function: Callable[..., Any], device: Device, count: int) -> Iterator[Place]:
        """A place for `count` calls of a function. Leaving it stops those that still run."""
        if self.are_remote:
            with closing(self._remote(function)) as remote:
                yield remote
        else:
            local = Threads(self._executor, function, device.tasks)
            with cores.blas_threads(device.threads // min(count, local.slots())), closing(local):
                yield local

    def _remote(self, function: Callable[..., Any]) -> Place:
        try:
            from kq.engine import remote
        except ImportError as error:
            raise Error("Tasks for other processes need the extra 'dask': pip install '.[dask]'") from error
        is_dask = "distributed" in sys.modules and isinstance(self._executor, sys.modules["distributed"].Client)
        return (remote.Cluster if is_dask else remote.Processes)(self._executor, function, self._threads)


def _bursts(
    place: Place, tasks: Iterator[T], prepare: Callable[[list[T]], Iterable[Arguments | None]]
) -> Iterator[list[tuple[T, Any, float]]]:
    finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
    pending: dict[Any, tuple[T, Arguments]] = {}

    def submit(task: T, given: Arguments, again: bool = False) -> None:
        future = place.submit(given, again)
        pending[future] = task, given
        future.add_done_callback(finished.put)

    try:
        while True:
            fresh = list(itertools.islice(tasks, max(0, 2 * max(place.slots(), 1) - len(pending))))
            for task, given in zip(fresh, prepare(fresh), strict=True):
                if given is not None:
                    submit(task, given)
            if not pending:
                if fresh:
                    continue
                return
            futures, burst = [], []
            with suppress(queue.Empty):
                futures = [finished.get(timeout=PATIENCE_SECONDS), *(finished.get() for _ in range(finished.qsize()))]
            for future, result in zip(futures, place.results(futures), strict=True):
                task, given = pending.pop(future)
                if result is None:
                    submit(task, given, again=True)
                else:
                    burst.append((task, *result))
            yield burst
    finally:
        for future in pending:
            with suppress(Exception):  # a scheduler that is gone has nothing left to cancel
                future.cancel()
