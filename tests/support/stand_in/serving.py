"""A worker's real stage and step loop on a stand-in that holds no weights, and a record of what each step queues."""

import random
import tempfile
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, cycle, pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import msgspec
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from tests.support.messages import make_metadata, make_worker
from tests.support.models import tiny_tokenizer
from tests.support.stand_in.device import StandIn, Wait
from tests.support.stand_in.tensors import CUDA
from tests.support.stand_in.timeline import Call, Launch, key_of
from towline.comm.frames import RingLimits
from towline.comm.http import Connection
from towline.comm.messages import MEDIA_TYPE, Lease, Results, ResultsAck, SamplingParams, SequenceState
from towline.coordinator.cluster.assignments import assign
from towline.pipeline.backends.cuda.hardware import gpu_of
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.dummy_weights import DummyWeights
from towline.pipeline.model.kv_cache import kv_caches
from towline.pipeline.sampling import sampler_probe
from towline.pipeline.stage import LocalStage
from towline.worker import step_loop
from towline.worker.coordinator_client import CoordinatorClient
from towline.worker.epoch import Epoch, EpochEnded, JobChanges
from towline.worker.opening import stage_options
from towline.worker.options import WorkerOptions
from towline.worker.outbox import Outbox
from towline.worker.stats import StatsMonitor
from towline.worker.watchdog import Watchdog

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "stream": True}
_MAX_TOKENS = 256
_SETTLING_STEPS = 3  # after the last prompt


class Cycle(NamedTuple):
    """From the start of one step's layers to the start of the next one's, so that nothing falls between two."""

    lengths: list[int]  # of its spans
    launches: list[Launch]
    waits: list[Wait]
    calls: list[Call]

    @property
    def host_seconds(self):
        return sum(call.host_seconds for call in self.calls)

    @property
    def gpu_seconds(self):
        return sum(call.gpu_seconds or 0 for call in self.calls)


class _Moment(NamedTuple):
    lengths: list[int]
    num_launches: int
    num_waits: int
    num_calls: int


class _InlineOutbox(Outbox):
    """Posts each step's results at once, in the step loop's thread.

    Its own thread would hold the GIL for as long, but on a busy machine would post seldom, and so seem cheap.
    """

    def __init__(self, epoch, deliver, ended):
        super().__init__(epoch, deliver, SimpleNamespace(is_set=partial(next, cycle((False, True)))))

    def put(self, deltas, failures, cancelled):
        if failures:
            raise RuntimeError(f"A stream failed: {failures}")
        if deltas:
            super().put(deltas, failures, cancelled)
            super().run()

    def run(self):
        pass


class _Acknowledger(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        results = msgspec.msgpack.decode(self.rfile.read(int(self.headers["Content-Length"])), type=Results)
        wanted = [(each.job, each.index, each.number + len(each.tokens)) for each in results.deltas]
        body = msgspec.msgpack.encode(ResultsAck(wanted, []))
        self.send_response_only(200)
        self.send_header("Content-Type", MEDIA_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def _coordinator():
    """The real client, of a server on loopback that takes its one connection and only acknowledges results."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Acknowledger) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield CoordinatorClient(Connection(f"http://127.0.0.1:{server.server_port}"))


class EmptyWeights(DummyWeights):
    def __init__(self, checkpoint, model):
        self.model = model

    def describe(self, name):
        spec = self.model.weights[name]
        return torch.empty(spec.stored_shape, dtype=spec.dtype, device="meta")

    def read(self, names):
        return (([name], torch.empty_like(self.describe(name), device=CUDA)) for name in names)


def config_of(architecture, shape):
    return AutoConfig.for_model(architecture, **shape, max_position_embeddings=8192, dtype="bfloat16")


@contextmanager
def stand_in_worker(config, capability=(9, 0), open_weights=EmptyWeights, **flags):
    """Holds a whole model. `flags` are `WorkerOptions`."""
    gpu = StandIn(CUDA, holds_values=False, capability=capability)
    gpu_of.cache_clear()
    try:
        with tempfile.TemporaryDirectory() as folder, gpu.installed():
            config.save_pretrained(folder)
            tiny_tokenizer().save_pretrained(folder)
            save_file({}, Path(folder, "model.safetensors"))
            yield StandInWorker(gpu, WorkerOptions(model=folder, backend="cuda", **flags), open_weights)
    finally:
        gpu_of.cache_clear()


class StandInWorker:
    def __init__(self, gpu, options, open_weights):
        self.gpu, self._options = gpu, options
        self._stage_options = own = stage_options(options, create_platform(CUDA))
        backend = own.create_backend(checkpoint := Checkpoint(options.model))
        model = backend.build_model(checkpoint)
        weights = open_weights(checkpoint, model)
        # Other probes compare the GPU's zeros with each other, and pass. This one would compare them with the host's.
        with patch.multiple(sampler_probe, verify_sampler=lambda *_: None, _verified=set()):
            self.stage = LocalStage(weights, backend, (0, len(model.layers)), own, lambda *_: None)
        self.vocab_size = model.trace.vocab_size
        self._random, self._numbers = random.Random(0), count()
        gpu.make_up = self._random_samples

    def serve(self, num_decodes, context, num_steps, chunk=0, **sampling):
        """Steady steps of so many streams. With `chunk`, each also holds a whole new prompt of that length."""
        stage, own, moments = self.stage, self._stage_options, []
        (assignment,) = assign("p0", 1, [make_worker("a")], [stage.layers], [], {}, 10)
        epoch = Epoch("model", assignment, None, CUDA, Watchdog(None), None, None)
        leases = [self._lease(context, _MAX_TOKENS, sampling) for _ in range(num_decodes)]
        epoch.add_jobs(JobChanges(leases, [], []))
        num_steps_left = 100 + num_steps + num_decodes * context // own.chunk_size

        def forward(spans, inputs, run=stage.forward):
            nonlocal num_steps_left
            with self.gpu.call():
                self._use_cache(sum(span.end for span in spans))
                if moments or sum(span.start >= context for span in spans) == num_decodes:
                    moments.append(self._moment(spans))
                    if chunk:
                        epoch.add_jobs(JobChanges([self._lease(chunk, 1, sampling)], [], []))
                num_steps_left -= 1
                if len(moments) > _SETTLING_STEPS + num_steps or not num_steps_left:
                    raise EpochEnded
            return run(spans, inputs)

        metadata = make_metadata(
            num_layers=stage.layers[1],
            vocab_size=self.vocab_size,
            context_limit=stage.model.context_limit,
            token_bytes=[b" word"] * self.vocab_size,
        )
        with (
            _coordinator() as coordinator,
            patch.object(stage, "forward", forward),
            patch.object(StatsMonitor, "run"),
            patch.object(step_loop, "Outbox", _InlineOutbox),
            suppress(EpochEnded),
        ):
            try:
                loop = step_loop.StepLoop(self._options, stage.platform, coordinator, lambda event: None)
                loop.run(epoch, stage, metadata, RingLimits(stage.num_blocks, own.batch_size, own.chunk_size), None)
            finally:
                epoch.end()
        stage.platform.synchronize()
        if len(moments) <= _SETTLING_STEPS + num_steps:
            raise RuntimeError(f"The {num_decodes} streams did not come to decode together.")
        return [self._cycle(*pair) for pair in pairwise(moments[_SETTLING_STEPS:])]

    def _lease(self, length, max_tokens, sampling):
        number, prompt = next(self._numbers), self._random.choices(range(1, self.vocab_size), k=length)
        state = SequenceState(index=0, choice=0, prompt=prompt, max_tokens=max_tokens)
        return Lease(f"job-{number}", SamplingParams(seed=number, **SAMPLING | sampling), [state])

    def _random_samples(self, shape, dtype):
        """There are no logits. One id over and over would be text that n-gram speculation always guesses."""
        samples = torch.zeros(shape, dtype=dtype)
        if len(shape) == 2:
            samples[:, 0] = torch.tensor(self._random.choices(range(1, self.vocab_size), k=shape[0]))
        return samples

    def _use_cache(self, num_tokens):
        tensors = [tensor for cache in kv_caches(self.stage.cache) for tensor in (cache.keys.inner, cache.values.inner)]
        self.gpu.timeline.cached_bytes = {key_of(each): num_tokens * each.nbytes // len(each) for each in tensors}

    def _moment(self, spans):
        gpu, lengths = self.gpu, [span.end - span.start for span in spans]
        return _Moment(lengths, len(gpu.launches), len(gpu.waits), len(gpu.timeline.calls))

    def _cycle(self, start, end):
        return Cycle(
            start.lengths,
            self.gpu.launches[start.num_launches : end.num_launches],
            self.gpu.waits[start.num_waits : end.num_waits],
            self.gpu.timeline.calls[start.num_calls : end.num_calls],
        )
