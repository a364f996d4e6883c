"""The colours of charts and maps."""

import numpy as np

LINES = ["#17707f", "#d9762b", "#7a5aa6", "#5b9a3c", "#c2456b", "#3d7fd1", "#94702f", "#6b7280"]
DARK, INK, ZERO, EDGE, FAINT = "#1f2933", "#4b5563", "#a8a49b", "#c9c6bf", "#e8e6e1"


class Ramp:
    """Colours for the levels from 0 to 1, which pass through evenly spaced stops."""

    def __init__(self, stops: str) -> None:
        channels = np.frombuffer(bytes.fromhex(stops), np.uint8).reshape(-1, 3).T
        steps = np.linspace(0, channels.shape[1] - 1, 256)
        self._table = np.zeros((257, 4), np.uint8)
        self._table[:256, :3] = np.rint([np.interp(steps, np.arange(len(x)), x) for x in channels]).T
        self._table[:256, 3] = 255

    def __call__(self, levels: np.ndarray) -> np.ndarray:
        """RGBA bytes, which are clear for NaN."""
        return self._table[np.nan_to_num(np.clip(levels * 256.0, 0, 255), nan=256).astype(int)]

    def names(self, levels: np.ndarray) -> list[str]:
        return [f"#{bytes(colour[:3]).hex()}" for colour in self(levels)]


# These two follow matplotlib's maps of the same names.
MAGMA = Ramp("000004 0d0a29 271258 491078 671b80 862781 a6317d c53c74 e34e65 f66c5c fc9065 feb67c fdda9c fcfdbf")
VIRIDIS = Ramp("440154 481c6e 453581 3d4d8a 34618d 2b748e 24878e 1f998a 25ac82 40bd72 67cc5c 98d83e cde11d fde725")
TEAL = Ramp("f4f2ec 8cc5c3 17707f 0c3b4a")
GREYS = Ramp("ffffff 000000")
