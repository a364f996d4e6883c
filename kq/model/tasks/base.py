"""What every task says of a model's answer. The defaults treat it as a vector of plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from kq.data.classes import model_classes
from kq.errors import Error, unknown
from kq.graph.build import Tensor
from kq.graph.head import Form
from kq.graph.layers import Layer
from kq.model.tasks.aim import Aim, Target
from kq.plugin import hooks
from kq.plugin.result import Quantity
from kq.signature import Padding

if TYPE_CHECKING:
    from kq.data import Batch, Samples
    from kq.model.adapter import Model

SURELY_ANOTHER = 5.0  # nats. Answers that lie further apart are no more unlike, only surer


@dataclass(frozen=True)
class Task:
    """What the answer is, how to score it, how far two answers are apart, and what scalar to explain.

    Answers are arrays with their samples first. `read` and `loss` work on a graph's tensors, so kq differentiates them.
    """

    name: ClassVar[str]
    quantities: ClassVar[Mapping[str, Quantity]] = {}  # those that `score` returns
    arrays: ClassVar[Mapping[str, str]] = {}
    reads_logits: ClassVar[bool] = True  # else the output, after any final softmax or sigmoid
    loss_in_nats: ClassVar[bool] = False  # else it means something only beside `usual_loss`
    has_odds: ClassVar[bool] = False  # whether what it explains has a probability

    layer: Layer  # that the answer is read from
    form: Form = "free"  # of that layer
    final_form: Form = "free"  # of the output, which may come later
    names: tuple[str, ...] = ()  # of the classes, where the model has them
    padding: Padding | None = None

    @staticmethod
    def installed() -> dict[str, type[Task]]:
        """By name. A plugin's task takes the place of kq's own of that name."""
        from kq.model.tasks.choice import BUILT_IN

        return {task.name: task for task in (*BUILT_IN, *hooks.tasks())}

    @classmethod
    def of(cls, model: Model) -> Self:
        head = model.compiler.index.head
        tensor = head.logits if cls.reads_logits else head.output
        layer = model.layer(model.compiler.index.name_of(tensor))
        form = head.form if tensor == head.output else "free"
        return cls(layer, form, head.form, model_classes(model.signature), model.signature.padding)

    def named(self, classes: tuple[str, ...]) -> Self:
        """As it would be if the model declared these classes."""
        return replace(self, names=classes)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """All that `read` needs. It finds any but the first among its `inputs`, by their tensors' names."""
        return (self.layer,)

    @property
    def offers(self) -> set[str]:
        """The `needs` of a metric that it meets."""
        errors = {"errors"} if type(self).errors is not Task.errors else set()
        return {"loss", "explanation"} | ({"score"} if self.quantities else set()) | errors

    @property
    def width(self) -> int:
        """How many classes, labels or values there are to choose from."""
        return math.prod(filter(None, self.layer.shape))

    def misfit(self) -> str:
        """What the output would have to be, if it cannot be this task's."""
        return "a fixed number of values a sample" if None in self.layer.shape[1:] else ""

    def read(self, y: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """The answer, from the layer's tensor."""
        return y.reshape(y.shape[0], -1)

    def decide(self, answer: np.ndarray) -> np.ndarray | None:
        """What the model says, such as a class. None where the answer is a matter of degree."""
        return None

    # Against the labels

    def check(self, model: Model, data: Samples) -> None:
        """Raise `kq.Error` unless the answers can be scored on this data."""

    def scored(self, model: Model, batch: Batch) -> np.ndarray:
        """The answer that `judge` gets."""
        return model.answer(batch.inputs)

    def judge(self, answer: np.ndarray, batch: Batch) -> dict[str, Any]:
        """What `score` needs of each sample."""
        raise NotImplementedError

    def score(self, values: dict[str, np.ndarray], data: Samples, seed: int) -> dict[str, Any]:
        """The task's quantities and arrays, from all that `judge` returned."""
        return {}

    def errors(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        """Each sample's error, which is 0 for a right answer and about 1 for a useless one."""
        raise Error(f"The task {self.name!r} gives no error for a single sample. Choose another metric.")

    def truth(self, batch: Batch) -> np.ndarray:
        """The response that would be right, as (samples, values)."""
        raise Error(f"The labels of the task {self.name!r} are no fixed number of values. Choose another metric.")

    def training_gradient(self, answer: np.ndarray, batch: Batch) -> np.ndarray:
        """The direction in which the loss against each sample's labels rises, by its answer."""
        raise Error(f"The task {self.name!r} has no loss against labels. Choose another metric.")

    # Against another answer

    def distance(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray:
        """How far each answer is from the reference's, and 0 for the same."""
        return per_sample((other - reference.astype(float)) ** 2).mean(axis=1)

    def changed(self, reference: np.ndarray, other: np.ndarray, batch: Batch) -> np.ndarray | None:
        """The share of each sample's decisions that differ. None where there are no decisions."""
        first, second = self.decide(reference), self.decide(other)
        return None if first is None else per_sample(first != second).mean(axis=1)

    def contrast(self, answers: np.ndarray, batch: Batch) -> float:
        """The usual distance between the answers to two samples, beside which any other distance is small or large.

        Where the samples are all alike, the distance from an answer that says nothing takes its place.
        """
        others = (np.roll(answers, shift, axis=0) for shift in range(1, min(len(answers), 4)))
        apart = float(np.mean([self.distance(answers, x, batch) for x in others] or 0))
        blank = float(self.distance(answers, np.zeros_like(answers), batch).mean())
        return min(max(apart, blank), SURELY_ANOTHER) if self.loss_in_nats else apart or blank

    def loss(self, answer: Tensor, reference: Tensor, weights: Tensor) -> Tensor:
        """How badly the answer keeps the part of the reference that `pick` gave weights to. kq adds up its entries."""
        return (change := answer - reference) * change * weights

    def usual_loss(self, answers: np.ndarray) -> np.ndarray:
        """The loss of an answer that knows only the whole data set, to broadcast against one sample's weights."""
        return answers.var(axis=0, dtype=float)

    def response(self, answer: np.ndarray) -> np.ndarray:
        """What a user sees of the answer, such as probabilities."""
        return answer

    def response_gradient(self, answer: np.ndarray, cotangent: np.ndarray, batch: Batch) -> np.ndarray:
        """A cotangent of the response, as one of the answer."""
        return cotangent

    # The scalar to explain

    def aim(self, model: Model, batch: Batch, target: Target) -> Aim:
        return Aim(self, model, batch, target)

    @property
    def explains_in_one_pass(self) -> bool:
        """Whether `default_cotangent` is the default target's, so that no pass is needed to find that first."""
        return False

    def default_cotangent(self, answer: Tensor) -> Tensor:
        """That of each sample's largest entry."""
        return answer.op.Equal(answer.op.ArgMax(answer, axis=1), np.arange(answer.shape[1])).astype(answer.dtype)

    def pick(self, aim: Aim) -> np.ndarray:
        """Weights, shaped like `aim.answer`, that select what `aim.target` names."""
        shape = (len(aim.batch), self.width)
        return np.ones(shape) if aim.is_default else np.broadcast_to(self.marks(self.number(aim.target)), shape)

    def explained(self, answer: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return per_sample(answer * weights).sum(axis=1)

    def log_odds(self, answer: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The natural logarithm of the odds of what is explained, for a task that `has_odds`."""
        return self.explained(answer, weights)

    def cotangent(self, aim: Aim) -> np.ndarray:
        """The gradient of `explained` by the answer."""
        return aim.weights

    def captions(self, aim: Aim) -> list[str]:
        """What is explained of each sample, in words."""
        if aim.is_default:
            return ["the output" if self.width == 1 else "the sum of the outputs"] * len(aim.batch)
        return [f"output {self.name_of(self.number(aim.target))}"] * len(aim.batch)

    def number(self, target: Target) -> int:
        """The class, label or output that has this name or number."""
        if isinstance(target, str):
            found = [n for n, name in enumerate(self.names) if target in (name, *name.split(", "))]
            if len(found) != 1:
                raise unknown("target", target, self.names, "Give a number, or a name that only one class has.")
            return found[0]
        if not isinstance(target, int | np.integer) or not 0 <= target < self.width:
            raise Error(
                f"The model has {self.width} classes or outputs, counted from 0, so the target cannot be {target}."
            )
        return int(target)

    def name_of(self, number: int) -> str:
        return self.names[number] if len(self.names) == self.width else str(number)

    def marks(self, numbers: Any) -> np.ndarray:
        """One-hot rows."""
        return np.equal.outer(numbers, np.arange(self.width))


def per_sample(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)
