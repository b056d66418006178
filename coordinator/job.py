"""A job's state and output. Plain data: no store, no sockets, no clock."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from ..comm.messages import Delta, Ending, Lease, Resume, Token
from .errors import Problem
from .plan import Plan

Status = Literal["submitted", "running", "finished", "failed", "cancelled"]
ENDED: tuple[Status, ...] = ("finished", "failed", "cancelled")


@dataclass
class SequenceOutput:
    tokens: list[Token] = field(default_factory=list)
    ending: Ending | None = None


@dataclass(eq=False, kw_only=True)
class Job:
    """The core's thread changes it. Readers on other threads take `status` first, and output only from `log`."""

    id: str
    model: str | None  # None until there is a model to default to
    created: float
    status: Status = "submitted"
    epoch: int | None = None  # that holds its lease
    batch: str | None = None
    attached: bool = False  # to a caller who waits for the reply, and for whom alone it runs
    result: bytes | None = None  # the reply, as JSON
    problem: Problem | None = None
    log: list[Delta] = field(default_factory=list)  # only grows, and repeats nothing
    outputs: list[SequenceOutput] = field(default_factory=list)
    open: set[int] = field(default_factory=set)  # sequences that have not ended
    _plan: Plan | None = None

    @property
    def ended(self) -> bool:
        return self.status in ENDED

    @property
    def has_events(self) -> bool:
        """Only a job from POST /jobs has readers who may come, or come back, for its events."""
        return self.batch is None and not self.attached

    @property
    def planned(self) -> bool:
        return self._plan is not None

    @property
    def plan(self) -> Plan:
        assert self._plan is not None, f"job {self.id} has not been checked yet"
        return self._plan

    @property
    def generated(self) -> int:
        return sum(
            output.ending.generated if output.ending else max(0, len(output.tokens) - self.plan.scored(index))
            for index, output in enumerate(self.outputs)
        )

    def set_plan(self, plan: Plan | None) -> None:
        self._plan = plan
        self.outputs = [SequenceOutput() for _ in range(plan.sequences if plan else 0)]
        self.open = set(range(len(self.outputs)))

    def record(self, delta: Delta) -> bool:
        """Keeps what is new in a delta, if anything. One that leaves a gap is passed over, and asked for again."""
        if delta.index not in self.open:
            return False
        output = self.outputs[delta.index]
        have = len(output.tokens)
        fresh = delta.tokens[have - delta.number :]
        if delta.number > have or not (fresh or delta.ending):
            return False
        output.tokens += fresh
        output.ending = delta.ending
        if delta.ending is not None:
            self.open.remove(delta.index)
        self.log.append(Delta(self.id, delta.index, have, fresh, delta.ending))
        return True

    def transcript(self) -> list[Delta]:
        """The log at its shortest, for the store."""
        outputs = enumerate(self.outputs)
        return [Delta(self.id, index, 0, out.tokens, out.ending) for index, out in outputs if out.tokens or out.ending]

    def wanted(self) -> list[tuple[str, int, int]]:
        return [(self.id, index, len(self.outputs[index].tokens)) for index in self.open]

    def lease(self, room: int, watched: bool = False) -> Lease:
        """Its unfinished sequences, for a pipeline in which one sequence can hold `room` tokens."""
        plan = self.plan
        sequences = [
            Resume(
                index=index,
                choice=index % plan.choices if plan.seeded else index,
                prompt=plan.prompt_of(index).ids,
                max_tokens=min(plan.max_tokens, room - len(plan.prompt_of(index).ids)),
                generated=[token.id for token in self.outputs[index].tokens[plan.scored(index) :]],
                delivered=len(self.outputs[index].tokens),
            )
            for index in sorted(self.open)
        ]
        sampling = replace(plan.sampling, stream=plan.sampling.stream or self.has_events or watched)
        return Lease(self.id, sampling, sequences, bulk=self.batch is not None)

    def room_needed(self) -> int:
        """As its plan says, or more if it has already generated more elsewhere."""
        plan = self.plan
        held = (len(plan.prompt_of(i).ids) + len(self.outputs[i].tokens) - plan.scored(i) for i in self.open)
        return max(plan.room_needed, max(held, default=0) + plan.up_to)
