"""A sample as a cooperative game. A coalition of its units is a whole number, with one bit for each."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import scipy

MOST_PLAYERS = 62
MOST_EXACT = 10


class Game:
    """Shapley's weights are those of coalitions that each player joins with one chance q, itself uniform in (0, 1).

    So one set of such coalitions, the contexts, serves any players: an effect overwrites only their bits.
    """

    def __init__(
        self, payoff: Callable[[np.ndarray], np.ndarray], n: int, draws: int, rng: np.random.Generator
    ) -> None:
        self._payoff, self._known = payoff, dict[int, float]()
        self.players = 1 << np.arange(n, dtype=np.int64)
        self.is_exact = n <= MOST_EXACT or 2**n <= draws * n * (n + 1) // 2
        if self.is_exact:
            self.contexts = np.arange(2**n)
            self._values = payoff(self.contexts[:, None] & self.players > 0).astype(float)
            sizes = np.bitwise_count(self.contexts)
            self.weights = scipy.special.beta(sizes + 1, n - sizes + 1)
        else:
            chances = (np.arange(draws) + rng.random(draws)) / draws
            self.contexts = (rng.random((draws, n)) < chances[:, None]) @ self.players
            self.weights = np.full(draws, 1 / draws)
            self._queues = rng.permuted(np.tile(self.players, (draws, 1)), axis=1)

    def value(self, coalitions: np.ndarray) -> np.ndarray:
        """The model runs once for each coalition."""
        if self.is_exact:
            return self._values[coalitions]
        distinct, places = np.unique(coalitions, return_inverse=True)
        if new := [x for x in distinct.tolist() if x not in self._known]:
            self._known.update(zip(new, self._payoff(np.array(new)[:, None] & self.players > 0), strict=True))
        return np.array([self._known[x] for x in distinct.tolist()], float)[places]

    def gains(self, players: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """What each player adds to each context: (players, contexts). A player may be several units."""
        return self.value(contexts | players[:, None]) - self.value(contexts & ~players[:, None])

    def synergies(self, a: np.ndarray, b: np.ndarray, contexts: np.ndarray) -> np.ndarray:
        """How much more each `a` adds when its `b` is there: (pairs, contexts)."""
        return self.gains(a, contexts | b[:, None]) - self.gains(a, contexts & ~b[:, None])

    def of_order(self, a: np.ndarray, b: np.ndarray, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's mean synergy over contexts of `order` other players, with its squared standard error."""
        both = (a | b)[:, None]
        if self.is_exact:
            contexts = self.contexts[np.bitwise_count(self.contexts) == order]
            return self.synergies(a, b, contexts).mean(axis=1, where=contexts & both == 0), np.zeros(len(a))
        # Each pair takes the first others of one queue, so that most pairs share their context.
        arrived = np.pad(self._queues.cumsum(axis=1), [(0, 0), (1, 0)])[:, order : order + 3]
        first, second, third = (arrived[:, extra] & ~both for extra in range(3))
        contexts = np.select([np.bitwise_count(x) == order for x in (first, second)], [first, second], third)
        synergies = self.synergies(a, b, contexts)
        return synergies.mean(axis=1), synergies.var(axis=1, ddof=1) / len(self._queues)

    def mean(self, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Over the contexts, with its standard error. Their chances rise evenly, so only neighbours are compared."""
        error = np.sqrt((np.diff(effects) ** 2).mean(axis=-1) / (2 * len(self.weights)))
        return effects @ self.weights, error * (not self.is_exact)

    def group(self, members: Sequence[int]) -> tuple[float, float]:
        """The benefit of the members acting as one, and the range of that benefit over all ways to split them up."""
        bits = self.players[list(members)]
        parts = (np.arange(2 ** len(bits))[:, None] >> np.arange(len(bits)) & 1) @ bits
        worth = self.value(self.contexts & ~bits.sum() | parts[:, None]) @ self.weights
        worth -= worth[0]
        best, worst = worth.copy(), worth.copy()
        for whole, part in itertools.product(range(len(parts)), repeat=2):
            if 0 < part < whole and part & whole == part:
                best[whole] = max(best[whole], best[part] + best[whole ^ part])
                worst[whole] = min(worst[whole], worst[part] + worst[whole ^ part])
        return worth[-1] - worth[1 << np.arange(len(bits))].sum(), best[-1] - worst[-1]

    def merges(self) -> list[tuple[int, int, int, float]]:
        """A tree over the players in their order: each merge joins [start, middle) and [middle, end), with its benefit.

        The next neighbours to merge are those whose interaction is largest beside their own effects, and beside their
        interactions with their other neighbours.
        """
        edges, merges = list(range(len(self.players) + 1)), []
        while len(edges) > 2:
            nodes = np.add.reduceat(self.players, edges[:-1])
            contexts = (self.contexts[:, None] & self.players[edges[:-1]] > 0) @ nodes
            own = np.abs(self.gains(nodes, contexts) @ self.weights)
            joint = self.synergies(nodes[:-1], nodes[1:], contexts) @ self.weights
            around = np.convolve(np.abs(joint), np.ones(3))[1:-1] + own[:-1] + own[1:]
            k = int(np.argmax(np.abs(joint) / np.where(around, around, 1)))
            merges.append((edges[k], edges.pop(k + 1), edges[k + 1], joint[k]))
        return merges
