"""Asks a run's row sampler which rows to lease, and tells it their outcomes.

The sampler only answers questions about rows that are due. It cannot name a row itself, so whatever it does,
the ledger settles each row once. Its first fault ends the run, and it is not called again.
"""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from msgspec import Struct

from asyncrl.config.curriculum import build_sampler
from asyncrl.curricula import Candidate, Observation, SignalCurriculum
from asyncrl.errors import one_line
from asyncrl.scheduling.health import Health
from asyncrl.scheduling.ledger import Ledger, RowId, Settled, Ticket
from asyncrl.scheduling.ranked_rows import RankedRows, SavedOrder
from asyncrl.scheduling.row_sampler import RowSampler
from asyncrl.types import Array, Outcome
from asyncrl.utils.attributes import Attributes
from asyncrl.utils.user_code import explain

# A sampler may skip two epochs of rows in a row, within these limits. The ledger holds them in memory.
MIN_SKIPS, MAX_SKIPS = 10_000, 100_000
_FAILED = object()


class Result(Struct, frozen=True):
    """An Observation without its row."""

    row: RowId
    outcome: Outcome
    rewards: tuple[float, ...]
    tokens: int


class CurriculumState(Struct, frozen=True):
    name: str | None  # of the sampler's class
    attributes: bytes
    orders: list[SavedOrder]
    unobserved: list[Result]  # since the sampler failed


class Curriculum:
    """With no sampler, it leases every row."""

    def __init__(
        self,
        setting: Any,
        unranked: RowSampler,
        health: Health,
        saved: CurriculumState | None,
        taken: int,
        version: int,
    ) -> None:
        """`taken` rows had been leased or skipped at the checkpoint of this `version`."""
        self._sampler = sampler = build_sampler(setting)
        self._attributes = Attributes(sampler)
        self.name = None if sampler is None else type(sampler).__name__
        self.name = "signal" if type(sampler) is SignalCurriculum else self.name
        self.failure: str | None = None
        self._unranked, self._health, self._version = unranked, health, version
        self._unobserved: list[Result] = []
        self._max_skips = min(max(MIN_SKIPS, 2 * unranked.epoch_length), MAX_SKIPS)
        self._pause_at = min(unranked.epoch_length or MAX_SKIPS, self._max_skips // 2)
        rank = self._rank if hasattr(sampler, "rank") else None
        self.rows = RankedRows(unranked, rank, saved.orders if saved else (), taken)

        if saved and saved.name != self.name:
            self.rows.rank_again()
            if saved.name:
                health.warnings.append(f"the state of the earlier curriculum, {saved.name}, is dropped")
        elif saved and self.name:
            self._restore(saved)
        if not unranked.sizes and (self.name == "signal" or rank):
            what = "signal" if self.name == "signal" else f"{self.name}'s rank"
            health.warnings.append(f"the curriculum {what} has no effect on the rows of an iterator")

    def grant(self, ledger: Ledger, version: int) -> tuple[Ticket | None, list[Settled]]:
        """Like `Ledger.grant`, and also returns the rows that are settled as skipped."""
        self._version, skipped = ledger.version, list[Settled]()
        while not self.failure and not self._unranked.waits_for:
            row = ledger.next_row(version) if hasattr(self._sampler, "choose") else None
            if row and not self._may_ask(ledger):
                break
            if row and not self._choose(row):
                skipped += [] if self.failure else self._skip(ledger)
                continue
            skipped += ledger.settle_skipped() if row else []
            ticket = ledger.grant(version)
            for used in [*(each.ticket for each in skipped), *([ticket] if ticket else [])]:
                self.rows.used(used.row)
            return ticket, skipped
        return None, skipped

    def observe(self, result: Result, version: int) -> None:
        if not hasattr(self._sampler, "observe"):
            return
        self._version = version
        more: dict[str, Any] = {"outcome": result.outcome, "rewards": result.rewards, "tokens": result.tokens}
        if self._call("observe", Observation(**self._describe(result.row), **more)) is _FAILED:
            self._unobserved.append(result)

    def metrics(self) -> dict[str, Any]:
        if not self.name:
            return {}
        own = {}
        if hasattr(self._sampler, "metrics"):
            own = self._call("metrics", expected="a dict of numbers", valid=_is_metrics)
        numbers = {} if own is _FAILED else {f"curriculum/{name}": float(own[name]) for name in own}
        return {"curriculum": self.name} | {name: n for name, n in numbers.items() if math.isfinite(n)}

    def save(self) -> CurriculumState | None:
        """Never raises: the checkpoint must be written, since it also holds the model."""
        attributes, faults = self._attributes.save() if self.name else (b"", [])
        if faults:
            self._fail(f"cannot be saved: {'; '.join(faults)}. The checkpoint has its other attributes")
        orders = self.rows.save()
        if not self.name and not orders:
            return None
        return CurriculumState(self.name, attributes, orders, [*self._unobserved])

    def _restore(self, saved: CurriculumState) -> None:
        try:
            self._attributes.restore(saved.attributes)
        except Exception as error:
            advice = "To go on without that state, rename the class"
            self._fail(f"cannot load its state from the checkpoint: {one_line(error)}. {advice}")
        for result in saved.unobserved:
            self.observe(result, self._version)

    def _may_ask(self, ledger: Ledger) -> bool:
        """A sampler that has refused a whole epoch may be waiting for outcomes, so it gets those first."""
        if ledger.skipping < self._pause_at:
            return True
        if ledger.expects_outcomes:
            return False
        if ledger.skipping >= self._max_skips:
            self._fail(f"skipped {ledger.skipping:,} rows in a row. A resume offers them again")
        return not self.failure

    def _skip(self, ledger: Ledger) -> list[Settled]:
        last = ledger.skip()
        if len(last) >= self._pause_at and (ledger.released or not ledger.done):  # or else it is an error
            self._health.warn("skipped", f"the curriculum {self.name} skipped the last {len(last):,} rows")
        return last

    def _choose(self, row: RowId) -> bool:
        answer = self._call("choose", Candidate(**self._describe(row)), "True or False", _is_bool)
        return answer is not _FAILED and bool(answer)

    def _rank(self, source: str, epoch: int, numbers: Array) -> Array | None:
        keys = np.empty(len(numbers))
        for place, number in enumerate(numbers):
            candidate = Candidate(**self._describe(RowId(epoch, int(number), source)))
            if (key := self._call("rank", candidate, "a number", _is_rank)) is _FAILED:
                return None
            keys[place] = key
        return keys

    def _describe(self, row: RowId) -> dict[str, Any]:
        return {
            "row": self._unranked.rows[row.source][row.number],
            "index": row.number,
            "source": row.source,
            "epoch": row.epoch,
            "step": self._version,
            "repeats": row.source in self._unranked.sizes,
        }

    def _call(
        self,
        method: str,
        about: Candidate | None = None,
        expected: str = "",
        valid: Callable[[Any], bool] = lambda answer: True,
    ) -> Any:
        if self.failure:
            return _FAILED
        try:
            answer = getattr(self._sampler, method)(*([about] if about else []))
            if valid(answer):
                return answer
            fault = f"it returned {answer!r:.80}, and not {expected}"
        except (Exception, SystemExit) as error:
            fault = explain(error)
        where = f", for {about.source} row {about.index}" if about else ""
        self._fail(f"failed in {method}{where}: {fault}")
        return _FAILED

    def _fail(self, what: str) -> None:
        self.failure = self.failure or f"the curriculum {self.name} {what}"
        self._health.stuck = self._health.stuck or self.failure


def _is_bool(answer: object) -> bool:
    """Only a bool will do: the None of a forgotten `return` would skip the row."""
    return isinstance(answer, bool | np.bool_)


def _is_rank(answer: Any) -> bool:
    return isinstance(answer, Real | np.bool_) and not math.isnan(answer)


def _is_metrics(answer: object) -> bool:
    return isinstance(answer, Mapping) and all(isinstance(each, Real | np.bool_) for each in answer.values())
