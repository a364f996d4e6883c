"""How a metric's work speaks to the run that it is part of."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(eq=False)
class Context:
    """How a metric speaks to the user. Long work calls `expect(seconds)` with the time that it has left."""

    expect: Callable[[float], object] = float
    notes: list[str] = field(default_factory=list)
    gradient_methods: set[str] = field(default_factory=set)  # for the report's provenance

    def note(self, text: str) -> None:
        """Tell the user, and the report's readers. The same text is told once."""
        self.notes.append(text)
