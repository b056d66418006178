"""What the last stage does with a step after its layers, in two halves between which the device samples."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..comm.frames import Step, StepLatency, StepOutput
from ..comm.messages import Delta, Failure, ModelMetadata
from ..pipeline.backends.base import HostCopy, Mark, StepTimer
from ..pipeline.backends.ops import indices
from ..pipeline.sampling.output_processor import LaunchedStep, OutputProcessor
from ..pipeline.scheduler.cache_manager import Limits
from ..pipeline.scheduler.microbatch import LatencyModel
from ..pipeline.scheduler.scheduler import StepAhead
from ..pipeline.spec_decode.mtp import MtpProposer
from ..pipeline.stage import Stage

Deliver = Callable[[list[Delta], list[Failure], list[str]], None]  # with the jobs that were cancelled


class Sampling(NamedTuple):
    """A step between its two halves."""

    step: Step
    launched: LaunchedStep
    samples: HostCopy | None
    mark: Mark  # the end of its work on the device

    def wait(self) -> Tensor | None:
        """Its samples, on the host. A step with none is waited for too, or a prompt's chunks would all be queued."""
        if self.samples:
            return self.samples.wait()
        self.mark.wait()
        return None


class LastStage:
    def __init__(self, stage: Stage, metadata: ModelMetadata, limits: Limits, deliver: Deliver) -> None:
        to_host = stage.platform.to_host if stage.platform.is_async else None
        self.processor = OutputProcessor(
            stage.lm_head, metadata, limits.num_blocks, sampler=stage.sampler, to_host=to_host
        )
        self._stage, self._deliver, self._vocab_size = stage, deliver, metadata.vocab_size
        head = stage.mtp_head
        self._mtp = MtpProposer(head, self.processor, limits, metadata.context_limit) if head else None
        self._head_model, self._host_model = LatencyModel(), LatencyModel()
        self._head_timer = stage.platform.step_timer(self._head_model.add)
        self._host_timer = StepTimer(self._host_model.add)

    @property
    def latency(self) -> StepLatency:
        """Of both halves, without any wait between them."""
        self._head_timer.poll()
        head, host = self._head_model.latency, self._host_model.latency
        return StepLatency(head.fixed + host.fixed, per_sample=head.per_row + host.per_row)

    def launch(self, step: Step, hidden: Tensor | None) -> Sampling:
        """Queues the LM head, the sampler and the copy of its samples. The step before must have been finished."""
        platform = self._stage.platform
        self._head_timer.start()
        launched = self.processor.launch(step, hidden)
        self._head_timer.stop(launched.result.num_samples)
        samples = None if launched.packed is None else platform.to_host(launched.packed)
        return Sampling(step, launched, samples, samples.mark if samples else platform.mark())

    def next_ids(self, sampling: Sampling, ahead: StepAhead) -> Tensor:
        """The ids of a step that runs ahead, of which the unknown ones never leave the device."""
        launched = sampling.launched
        ids = indices([*map(launched.rows.__getitem__, ahead.unknown), *ahead.tokens], self._stage.platform.device)
        if ahead.unknown and launched.packed is not None:
            unknown = ids[: len(ahead.unknown)]
            # Logits that are not numbers fail their sequence later, and must not fail the embedding meanwhile.
            unknown.copy_(launched.packed[:, 0].index_select(0, unknown)).clamp_(0, self._vocab_size - 1)
        return ids

    def finish(self, sampling: Sampling, samples: Tensor | None) -> StepOutput:
        """Checks stops, delivers the new tokens, and runs the MTP head if the step asks for that."""
        step = sampling.step
        self._host_timer.start()
        result = self.processor.finish(sampling.launched, samples)
        self._host_timer.stop(result.num_samples)
        self._deliver(result.deltas, result.failures, step.cancelled_jobs)
        return self._mtp.add_chains(step, result.output) if self._mtp else result.output
