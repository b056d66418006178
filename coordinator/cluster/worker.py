"""One worker, as the coordinator knows it. Plain data: no store, no sockets, no clock."""

from dataclasses import dataclass, field

from ...comm.messages import Assignment, Layers, ModelStatus, Report, WorkerInfo

RETURN_SECONDS = 1.5  # for which spares give way to an ended epoch's workers, who hold their layers already

Group = tuple[str, int | None]  # a model and the stages wanted. Only workers of one group share a pipeline


@dataclass(eq=False)
class Worker:
    info: WorkerInfo
    report: Report
    deadline: float
    model: str  # that it serves, is loading for a handover, or served last
    place: Assignment | None = None
    changes: int = 0  # how many of its reports have been news
    peers: dict[str, "Worker"] = field(default_factory=dict, repr=False)  # whose links to it are measured
    delays: dict[str, float | None] = field(default_factory=dict)  # of its links, by peer
    measured_by: float | None = None  # None until it has been given peers
    heard_at: float = float("-inf")
    hung_up: bool = False
    rivals: dict[str, float] = field(default_factory=dict)  # by incarnation, since when each has asked for its id
    survivor_of: str | None = None  # the model of an epoch that has yet to be replaced
    unplaced_at: float = float("-inf")
    rest_until: float = 0.0  # so that a ring which cannot form is not retried in a tight loop
    next_layers: Layers | None = None  # to load for a handover
    told_to_drain: bool = False
    stopping: bool = False
    waits_for: str = "a place"  # why it has no place

    @property
    def groups(self) -> list[Group]:
        return [(model, self.info.stages) for model in self.info.models]

    @property
    def model_status(self) -> ModelStatus | None:
        return self.report.model_statuses.get(self.model)

    @property
    def offloaded(self) -> list[str]:
        return [model for model, model_status in self.report.model_statuses.items() if model_status.offloaded]

    @property
    def leaving(self) -> bool:
        return self.stopping or self.told_to_drain or self.report.draining

    def is_news(self, report: Report) -> bool:
        return report.serial > self.report.serial and _gist(report) != _gist(self.report)

    def take(self, report: Report) -> bool:
        """Keeps the report unless it has been overtaken. Returns whether it was news."""
        if news := self.is_news(report):
            self.changes += 1
            self.delays = {link.peer: link.delay for link in report.links}
        if report.serial > self.report.serial:
            self.report = report
        return news

    def has_dialled(self, peer: "Worker") -> bool:
        return peer.info.id in self.delays

    def must_prepare(self, report: Report) -> bool:
        return self.next_layers is not None and report.preparing != (self.model, self.next_layers)

    def due_for(self, now: float) -> str | None:
        """The model whose epoch it has only just survived."""
        return self.survivor_of if now < self.unplaced_at + RETURN_SECONDS else None

    def is_measured(self, now: float) -> bool:
        return self.measured_by is not None and now >= self.measured_by

    def is_free(self, now: float) -> bool:
        """A worker that died with its epoch never says `spare` again, so it is never placed again."""
        standing_by = self.report.state == "spare" and self.report.epoch is None and not self.hung_up
        return standing_by and self.is_measured(now) and now >= self.rest_until


def _gist(report: Report) -> object:
    """What decisions depend on, unlike the progress of a download."""
    return report.state, report.epoch, report.model_statuses, report.links, report.draining
