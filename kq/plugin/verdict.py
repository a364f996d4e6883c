"""What a metric concludes."""

from dataclasses import dataclass
from typing import Literal, get_args

Level = Literal["problem", "doubt", "advice", "fine"]


@dataclass(frozen=True)
class Verdict:
    """A finding in plain sentences, at the `level` "problem", "doubt", "advice" or "fine".

    `compared` and `onset` say which model diverges from the reference, and at which layer. `quote` is a part of the
    evidence that `keep_inputs=False` cuts out. `pictured` names a model whose pictures the page shows beside it.
    """

    text: str
    evidence: str = ""
    next_step: str = ""
    level: Level = "advice"
    metric: str = ""  # the engine fills it in
    compared: str = ""
    onset: str = ""
    quote: str = ""
    pictured: str = ""

    @property
    def rank(self) -> int:
        """0 for the most serious."""
        return get_args(Level).index(self.level)

    def __str__(self) -> str:
        return " ".join(filter(None, [self.text, self.evidence, self.next_step]))
