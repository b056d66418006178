"""The models that the coordinator has requested of a worker with no `--model`. It is the main thread's.

Each is opened by another process, then measured, and only then reported. Any failure makes it a refusal.
"""

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from loguru import logger
from msgspec.structs import replace

from ..comm.messages import Layers, ModelMetadata, ModelStatus, Profile, Report, RequestedModel
from ..pipeline.backends.base import Platform
from .crashes import MAX_CRASHES, CrashRecord
from .engine import Engine, Timing
from .events import Event, Fetched, ModelRefused, Prepared, Refusal, StageChanged, Timed, start_thread
from .fetching import Download, Open, Task, fetch
from .opening import OpenedModel
from .options import WorkerError, WorkerOptions

_RETRY_SECONDS = (15.0, 30.0, 60.0, 120.0, 300.0)  # after each refusal in a row whose cause may pass
_MAX_OPENING = 3  # at once, each in a process that takes some hundred MB
_QUIET_SECONDS = 10.0  # without work, before a profile run that could wait. One in a failover would lengthen the pause
_DEADLY = (
    f"This worker has crashed or hung {MAX_CRASHES} times in a row while it loaded the model. See its log. "
    "To try again, request the model with --replace, or stop the worker with Ctrl-C or SIGTERM and start it."
)


@dataclass
class _Offer:
    request: RequestedModel
    cancelled: threading.Event = field(default_factory=threading.Event)  # ends the task that is under way
    opened: OpenedModel | None = None
    status: ModelStatus | None = None  # once it is measured
    refusal: str | None = None
    progress: str | None = None
    num_refusals: int = 0


class Offers:
    def __init__(
        self,
        options: WorkerOptions,
        platform: Platform,
        memory: int,
        engine: Engine,
        crashes: CrashRecord,
        tell: Callable[[Event], None],
    ) -> None:
        """`memory` is what the device has free while it holds no stage."""
        self._is_serving = False  # the engine has an epoch, or layers to load
        self._quiet_since = time.monotonic()
        self._options = options
        self._device = platform.device
        self._memory = memory
        self._engine = engine
        self._crashes = crashes
        self._tell = tell
        self._offers: dict[str, _Offer] = {}
        self._timed: Profile | None = None  # of the model that was last timed
        self._downloading: _Offer | None = None
        self._opening = threading.Semaphore(_MAX_OPENING)

    @property
    def metadata(self) -> dict[str, ModelMetadata]:
        return {key: offer.opened.metadata for key, offer in self._offers.items() if offer.opened}

    def describe(self, report: Report) -> Report:
        offers = self._offers.items()
        statuses = {key: offer.status for key, offer in offers if offer.status}
        if report.preparing and report.preparing[0] not in statuses:  # to be asked for again, if it is opened again
            report = replace(report, preparing=None, prepared=None)
        return replace(
            report,
            requested=list(self._offers),
            model_statuses=statuses,
            refusals={key: offer.refusal for key, offer in offers if offer.refusal},
            progress={key: offer.progress for key, offer in offers if offer.progress},
        )

    def note_activity(self, is_serving: bool) -> None:
        """Call it with every event. A worker that has been free for a while times a model that has scaled times."""
        now = time.monotonic()
        if is_serving or self._is_serving:
            self._quiet_since = now
        elif now > self._quiet_since + _QUIET_SECONDS:
            scaled = (key for key, offer in self._offers.items() if offer.status and offer.status.profile.is_scaled)
            if (key := next(scaled, None)) is not None:
                self._quiet_since = now
                self._engine.tasks.put(Timing(key))
        self._is_serving = is_serving

    def request(self, requested: Sequence[RequestedModel]) -> None:
        """Opens these, and closes all others."""
        wanted = {request.key: request for request in requested}
        for key, offer in list(self._offers.items()):
            if key not in wanted or not _meets(offer, wanted[key]):
                logger.info("Closing {}", offer.request.source)
                self._close(self._offers.pop(key))
        for key, request in wanted.items():
            if key not in self._offers:
                logger.info("Opening {}, which the coordinator requests", request.source)
                self._offers[key] = offer = _Offer(request, progress="opening the model")
                self._open(offer)
        self._offers = {key: self._offers[key] for key in wanted}

    def download(self, key: str, layers: Layers) -> None:
        self.stop_download()
        if (offer := self._offers.get(key)) and offer.opened and offer.status:
            self._downloading, offer.progress = offer, "about to begin"
            self._start(offer, Download(offer.opened.options, self._device, offer.opened.identity, layers))

    def stop_download(self) -> None:
        """What has arrived is kept."""
        if offer := self._downloading:
            offer.cancelled.set()
            offer.progress = None
        self._downloading = None

    def handle(self, event: Fetched | Timed | StageChanged | ModelRefused) -> None:
        if (offer := self._offers.get(event.model)) is None:
            return
        match event:
            case Fetched(_, cancelled) if cancelled.is_set():
                pass
            case Fetched(result=str(detail)):
                offer.progress = detail
            case Fetched(result=OpenedModel() as opened):
                self._measure(offer, opened)
            case Fetched(key, result=(first, end)):
                self.stop_download()
                self._tell(Prepared(key, (first, end)))
            case Fetched(result=Refusal() as refusal):
                self._refuse(offer, refusal)
            case ModelRefused(_, refusal) if offer.opened:
                self._refuse(offer, refusal)
            case Timed(_, opened, status, memory) if opened is offer.opened:
                self._timed, self._memory = status.profile, memory
                self._accept(offer, status)
            case StageChanged(_, status) if offer.status:
                offer.status = status
                offer.num_refusals *= status.held is None

    def _open(self, offer: _Offer, delay: float = 0) -> None:
        try:
            if self._crashes.is_deadly(offer.request.key):
                raise WorkerError(_DEADLY)
            options = self._options.for_request(offer.request)
        except WorkerError as error:
            self._refuse(offer, Refusal(str(error)))
        else:
            self._start(offer, Open(options, self._device, options.usable(self._memory)), delay)

    def _start(self, offer: _Offer, task: Task, delay: float = 0) -> None:
        key, cancelled = offer.request.key, threading.Event()
        offer.cancelled = cancelled

        def work() -> None:
            if cancelled.wait(delay):
                return
            with self._opening if isinstance(task, Open) else threading.Lock():
                result = not cancelled.is_set() and fetch(
                    task, lambda detail: self._tell(Fetched(key, cancelled, detail)), cancelled, self._is_serving
                )
            if result:
                self._tell(Fetched(key, cancelled, result))

        start_thread("fetch", work, self._tell)

    def _measure(self, offer: _Offer, opened: OpenedModel) -> None:
        """A profile run needs the device, and on a GPU the memory that the running stage's cache has taken."""
        if self._is_serving and self._timed:
            status = replace(opened.status, profile=_scaled(opened.status.profile, self._timed))
            offer.opened = dataclasses.replace(opened, status=status)
            self._engine.add_model(offer.opened)
            self._accept(offer, status)
        else:
            offer.opened, offer.progress = opened, "measuring the model"
            self._engine.add_model(opened)
            self._engine.tasks.put(Timing(offer.request.key))

    def _accept(self, offer: _Offer, status: ModelStatus) -> None:
        if offer.status is None:
            logger.info("{} is open", offer.request.source)
            offer.refusal = offer.progress = None
        offer.status = status

    def _refuse(self, offer: _Offer, refusal: Refusal) -> None:
        self._close(offer)
        offer.refusal = refusal.cause
        if not refusal.may_pass:
            logger.warning("Refusing {}: {}", offer.request.source, refusal.cause)
            return
        delay = _RETRY_SECONDS[min(offer.num_refusals, len(_RETRY_SECONDS) - 1)]
        logger.warning("Refusing {} for {:.0f} s: {}", offer.request.source, delay, refusal.cause)
        offer.num_refusals += 1
        offer.refusal += " The worker will try again."
        self._open(offer, delay)

    def _close(self, offer: _Offer) -> None:
        if offer is self._downloading:
            self.stop_download()
        offer.cancelled.set()
        offer.opened = offer.status = offer.progress = None
        self._engine.remove_model(offer.request.key)


def _meets(offer: _Offer, request: RequestedModel) -> bool:
    """A request that has since been pinned to the commit which is open asks for nothing new."""
    revisions = [offer.request.revision, *([offer.opened.options.revision] if offer.opened else [])]
    return any(request == replace(offer.request, revision=revision) for revision in revisions)


def _scaled(estimated: Profile, timed: Profile) -> Profile:
    """The times of another model, in proportion to the bytes of a layer and of the head, which a typical step reads."""
    ratio = fmean(estimated.layer_bytes) / fmean(timed.layer_bytes)
    return replace(
        estimated,
        fixed_seconds=timed.fixed_seconds,
        layer_seconds=timed.layer_seconds * ratio,
        prefill_seconds=timed.prefill_seconds * ratio,
        head_seconds=timed.head_seconds * estimated.head_bytes / max(1, timed.head_bytes),
        hardware=timed.hardware,
        share=timed.share,
        has_own_clock=timed.has_own_clock,
        is_scaled=True,
    )
