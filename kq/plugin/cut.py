"""Where one model can take over from another."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    """A place where the reference can take over from a model. Its `pairs` name all the tensors to hand over."""

    layer: str
    partner: str
    bypasses: tuple[tuple[str, str], ...] = ()  # skip connections, each by the model's name and the reference's
    unmatched: tuple[str, ...] = ()  # the reference's skip connections that have no counterpart
    is_complete: bool = False  # whether earlier cuts reach the reference's answer only through this one's tensors

    @property
    def pairs(self) -> tuple[tuple[str, str], ...]:
        return (self.layer, self.partner), *self.bypasses
