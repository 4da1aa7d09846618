from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import structs

from asyncrl.data.sources import RowIterator, adopt
from asyncrl.errors import require
from asyncrl.types import Row, Sampling
from asyncrl.utils.schema import COUNT, Setting, Settings


class Evaluation(Settings, frozen=True, eq=False):
    """Rows to score before and after training, and `every` so many steps.

    By default it samples greedily, or at training's temperature if `group_size` is above 1.
    """

    rows: Sequence[Row]
    name: str = "eval"
    sampling: Sampling | None = None
    group_size: Annotated[
        int, Setting("evaluation", "of each row, for pass@k; a single one is greedy", COUNT, "eval_samples")
    ] = 1
    every: Annotated[
        int | None, Setting("evaluation", "also score every N steps during training", COUNT, "eval_every")
    ] = None
    pass_reward: Annotated[
        float, Setting("evaluation", "the least reward that counts as correct", flag="eval_pass_reward")
    ] = 1.0
    env: Any = None  # in place of the generator's

    def __post_init__(self) -> None:
        structs.force_setattr(self, "rows", adopt(self.rows, f"the evaluation {self.name!r}"))
        is_list = not isinstance(self.rows, RowIterator)
        require(is_list, f"the evaluation {self.name!r} needs a list, not an iterator")
        super().__post_init__()


class HeldOut(Evaluation, frozen=True, eq=False):
    """An evaluation in supervised training, where the learner computes the rows' loss."""


def pass_at(evaluation: Evaluation) -> list[int]:
    """The k for which it reports pass@k."""
    size = evaluation.group_size
    return [k for k in range(2, size + 1) if k == size or k.bit_count() == 1]


def resolve_sampling(evaluation: Evaluation, training: Sampling) -> Sampling:
    usual = training if evaluation.group_size > 1 else structs.replace(training, temperature=0)
    return evaluation.sampling or usual
