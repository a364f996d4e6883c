"""Several backward passes for one forward pass: a gradient's graph, cut in two where the cotangent comes in."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from kq.autodiff.reverse import path
from kq.graph.blocked import is_blocked, to_blocked
from kq.graph.build import Call, Tensor
from kq.model.compiler import Compiled, Draft, count_of, take
from kq.model.passes import COTANGENT, AnswerGradient, _answer
from kq.runtime import Feeds

KEPT = "kq:kept:"


@dataclass(frozen=True)
class There(AnswerGradient):
    """The answer, and then all that the way back reads of the forward pass."""

    def build(self, draft: Draft) -> list[Tensor]:
        answer, kept, _ = self._halves(draft)
        return [answer, *kept]

    def _halves(self, draft: Draft) -> tuple[Tensor, list[Tensor], Tensor]:
        tracer = self._trace(draft)
        y = _answer(tracer, self.task)
        cotangent = tracer.op.input(COTANGENT, y.shape)
        [gradient] = self._gradients(draft, tracer, y, cotangent)
        calls, varying = path([cotangent], gradient)
        read = dict.fromkeys(x for call in calls for x in call.reads)
        return y, [x for x in read if x.source and x not in varying and not x.is_constant], gradient


@dataclass(frozen=True)
class Back(There):
    """The gradient, from the cotangent and from what `There` keeps."""

    def build(self, draft: Draft) -> list[Tensor]:
        _, kept, gradient = self._halves(draft)
        inputs = [x.op.input(f"{KEPT}{number}", x.shape, x.dtype) for number, x in enumerate(kept)]
        laid_out = [to_blocked(given) if is_blocked(x) else given for x, given in zip(kept, inputs, strict=True)]
        for x, given in zip(kept, laid_out, strict=True):
            x.source = Call(onnx.helper.make_node("Identity", [given.name], [x.name]), [given], {})
        return [gradient]


def backward_each(there: Compiled, back: Compiled, feeds: Feeds, cotangents: Sequence[np.ndarray]) -> np.ndarray:
    """Each core takes some rows through all their passes, so that it keeps the forward pass of those alone."""

    def run(rows: np.ndarray) -> np.ndarray:
        given = {name: take(x, rows) for name, x in feeds.items()}
        given |= {f"{KEPT}{number}": x for number, x in enumerate(there.session.run(given)[1:])}
        return np.stack([back.session.run(given | {COTANGENT: take(x, rows)})[0] for x in cotangents])

    count = count_of(feeds)
    return np.concatenate(there.session.device.map(run, there.chunks(count)), axis=1)[:, :count]
