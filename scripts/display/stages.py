"""Workers as `towline status` shows them: the stages of a pipeline, and those with no place."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from .cluster_records import Pipeline, Worker
from .job_report import state
from .load import seconds
from .plain import one_line
from .tables import table

_BAR_CELLS = 20


def pipeline_view(pipeline: Pipeline, stages: Sequence[Worker]) -> RenderableType:
    name = one_line(f"Pipeline {pipeline.id}")
    title = Text.assemble((name, "bold"), " ", state(pipeline.state), one_line(f", serving {pipeline.model}"))
    facts = [f"epoch {pipeline.epoch}", *(f"prime {w.prime}" for w in stages[:1]), _pipeline_use(pipeline)]
    if pipeline.slowest is not None:
        facts.append("* slowest")
    headers = ("RANK", "WORKER", "LAYERS", "DEVICE", "MEMORY", "BUSY", "LINK", "STATE")
    rows = [
        (
            str(w.rank),
            w.id,
            w.layer_range,
            w.devices,
            _memory(w),
            _busy(w, pipeline),
            seconds(w.link_delay),
            state(w.state),
        )
        for w in stages
    ]
    lines = [Text(one_line(line)) for line in (", ".join(facts), f"precision {_precisions(stages)}")]
    return Group(title, *lines, table(headers, rows, yielding="WORKER"), *_remarks(stages))


def unplaced_view(workers: Sequence[Worker]) -> RenderableType:
    rows = [(w.id, w.devices, w.precision, _memory(w), state(w.state), w.model) for w in workers]
    return Group(table(("WORKER", "DEVICE", "PRECISION", "MEMORY", "STATE", "MODEL"), rows), *_remarks(workers))


def worker_line(worker: Worker) -> str:
    """It holds no measurement, and progress only in tenths, so it changes only when something has happened."""
    line = f"worker {worker.id} {worker.state}"
    if worker.layers:
        line += f", pipeline {worker.pipeline}, rank {worker.rank}, layers {worker.layer_range}, prime {worker.prime}"
    line = ", ".join([line, *worker.asides])
    detail = worker.detail if worker.progress is None else f"{int(worker.progress * 10) * 10}%"
    return f"{line}: {detail}" if detail else line


def measured_lines(pipeline: Pipeline, stages: Sequence[Worker]) -> Iterator[str]:
    yield f"pipeline {pipeline.id}: {_pipeline_use(pipeline)}"
    for w in stages:
        facts = {"device": w.devices, "memory": _memory(w), "busy": _share(w.busy), "link": seconds(w.link_delay)}
        known = [f"{name} {value}" for name, value in facts.items() if value != "-"]
        known += [f"precision {w.precision}"] if w.dtype else []
        known += filter(None, ["slowest" if w.rank == pipeline.slowest else "", w.detail])
        yield f"pipeline {pipeline.id} rank {w.rank}: {', '.join(known)}"


def _remarks(workers: Sequence[Worker]) -> Iterator[Text]:
    """Under the table, where there is room for them."""
    for worker in workers:
        if remark := ", ".join(filter(None, [worker.detail, *worker.asides])):
            line = Text(one_line(f"{worker.id}: "))
            if worker.progress is not None:
                done = round(worker.progress * _BAR_CELLS)
                line.append(f"[{'#' * done}{'.' * (_BAR_CELLS - done)}] {worker.progress:.0%}  ", "cyan")
            yield line.append(one_line(remark), "red" if worker.state == "failed" else "yellow")


def _precisions(stages: Sequence[Worker]) -> str:
    """A line of its own, because the table has no room for it."""
    ranks: dict[str, list[str]] = {}
    for worker in stages:
        ranks.setdefault(worker.precision, []).append(str(worker.rank))
    if len(ranks) == 1:
        return next(iter(ranks))
    return "; ".join(f"{precision} on rank {', '.join(each)}" for precision, each in ranks.items())


def _pipeline_use(pipeline: Pipeline) -> str:
    jobs = f"{pipeline.jobs} job{'s' * (pipeline.jobs != 1)}"
    return jobs if pipeline.kv_use is None else f"{jobs}, KV cache {pipeline.kv_use:.0%} used"


def _busy(worker: Worker, pipeline: Pipeline) -> Text:
    share = _share(worker.busy).rjust(4)
    return Text(f"{share}*", "bold magenta") if worker.rank == pipeline.slowest else Text(f"{share} ")


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _memory(worker: Worker) -> str:
    if worker.memory_used is None or worker.memory_limit is None:
        return "-"
    used, limit = worker.memory_used / 1e9, worker.memory_limit / 1e9
    return f"{used:.1f}/{limit:.{int(limit < 10)}f} GB"
