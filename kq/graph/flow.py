"""Which tensors the main input flows through. Each question takes one sweep, since a graph's nodes are in order."""

from collections.abc import Container, Iterable, Iterator


class Flow:
    """`sources` and `readers` hold the input, and each tensor that is made from it."""

    def __init__(self, start: str, steps: Iterable[tuple[str, Iterable[str]]]) -> None:
        self.sources: dict[str, set[str]] = {start: set()}
        self.readers: dict[str, list[str]] = {start: []}
        for name, read in steps:
            if sources := self.sources.keys() & read:
                self.sources[name], self.readers[name] = sources, []
                for source in sources:
                    self.readers[source].append(name)

    def distances(self, start: str) -> dict[str, int]:
        """The fewest steps to each tensor that is made from `start`, the nearest first."""
        found, waiting = {start: 0}, [start]
        for name in waiting:
            waiting += (fresh := [x for x in self.readers[name] if x not in found])
            found |= dict.fromkeys(fresh, found[name] + 1)
        return found

    def before(self, end: str, known: Container[str] = ()) -> set[str]:
        """The tensors that `end` is made from, back to the `known` ones."""
        found: set[str] = set()
        waiting = [end]
        while waiting:
            waiting += (fresh := [x for x in self.sources.get(waiting.pop(), ()) if x not in found and x not in known])
            found.update(fresh)
        return found

    def cuts(self, start: str, end: str) -> Iterator[str]:
        """The tensors after `start` that every path to `end` passes, which are those that no step leaps over."""
        between = self.distances(start).keys() & {end, *self.before(end)}
        places = {name: place for place, name in enumerate(self.sources) if name in between}
        farthest = -1
        for name, place in places.items():
            if place == farthest:
                yield name
            farthest = max([farthest, *(places.get(x, -1) for x in self.readers[name])])
