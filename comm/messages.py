"""What workers and the coordinator say to each other, as MessagePack over HTTP."""

import hashlib
import re
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, msgpack
from msgspec.structs import replace

from .cache_size import CacheCost, CacheShape

# Raised whenever a message here or in `frames` changes shape. Unequal sides refuse each other.
PROTOCOL = 11
MEDIA_TYPE = "application/msgpack"
POLL_SECONDS = 2.0  # that a poll waits for news, or twice that in a large cluster
SILENCE_SECONDS = 10.0  # by default, a worker or a neighbour not heard from for this long is gone
PART_BYTES = 512 << 10  # a longer message goes in parts, since nginx by default refuses a request of over 1 MB
BUILT_IN_RELAY = "coordinator"  # the id of the relay on the coordinator's own port
LOOPBACK = "127.0.0.1"
MAX_ALTERNATIVES = 20  # beside each token
RANKED = MAX_ALTERNATIVES + 1  # the `score_depth` that has every alternative, and ranks

Layers = tuple[int, int]  # first, end
Channel = Literal["nccl", "gloo", "inline"]
ChannelWish = Literal["auto", "distributed", "inline"]
FinishReason = Literal["stop", "length"]
WorkerState = Literal["starting", "spare", "downloading", "loading", "connecting", "ready", "failed"]


class Identity(Struct, frozen=True, kw_only=True):
    """What a fingerprint is made of, so that a refusal can say which part differs. It is stored."""

    config: str  # digests
    tokenizer: str  # with the chat templates
    code: str | None  # None unless the model's own code runs
    weights: str
    source: Literal["folder", "Hub", "bucket"]  # not in the fingerprint. A bucket has its own digests of weights
    dtype: str | None = None  # None for each device's default
    quantize: str | None = None
    activation_bits: int | None = None
    max_model_len: int | None = None  # None for the model's own context
    adapter: str | None = None  # a digest of the LoRA that is merged in


class SamplingDefaults(Struct, frozen=True, omit_defaults=True):
    """What a model's `generation_config.json` recommends. It is stored."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


class ModelMetadata(Struct, frozen=True, kw_only=True, dict=True):
    """All that the coordinator knows of a model. It is stored, so a new field needs a default."""

    fingerprint: str  # of its identity; only workers that can serve it share a pipeline
    num_layers: int = field(name="layer_count")  # as it is stored
    vocab_size: int  # ids that the model takes, which may be more than the tokenizer has
    context_limit: int
    eos_ids: list[int]
    tokenizer_json: str  # for `tokenizers.Tokenizer.from_str`; encodes as `AutoTokenizer` does
    token_bytes: list[bytes]  # what each of the `vocab_size` ids stands for in the middle of a text
    special_ids: list[int]  # ids that add nothing to generated text
    special_tokens: dict[str, str]  # "bos_token" and its kin, as chat templates name them
    chat_template: str | None
    revision: str | None = None  # the Hub's commit, to which later workers are held
    identity: Identity | None = None
    clean_up_spaces: bool = False  # transformers' `decode` removes spaces before punctuation
    tool_template: str | None = None  # the template named "tool_use", which takes the other's place if there are tools
    tool_parser: str | None = None  # a dialect that the operator named
    recommended: SamplingDefaults = SamplingDefaults()
    uses_recommended: bool = False  # where a request leaves a setting out

    def generated_bytes(self, token: int) -> bytes:
        return b"" if token in self._special else self.token_bytes[token]

    @cached_property
    def settings(self) -> str:
        """A digest of what only the coordinator acts on. Workers that differ in it can still share a pipeline."""
        values = self.tool_template, self.tool_parser, self.recommended, self.uses_recommended
        return hashlib.sha256(msgpack.encode(values)).hexdigest()[:16]

    @cached_property
    def _special(self) -> frozenset[int]:
        return frozenset(self.special_ids)


class Cpus(Struct, frozen=True):
    """What a worker may compute on, by which stages tell whether they compete."""

    kernel: str  # the same for all the processes and containers of one machine
    cores: tuple[int, ...]
    quotas: tuple[tuple[int, float], ...]  # each cgroup that limits its CPU time, and to how many cores


# Checked as a message is decoded. One worker's zero or NaN would stop placement for every model.
_Count = Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(ge=1e-15, le=1e15)]
_Seconds = Annotated[float, Meta(ge=0, le=1e15)]


class WorkerInfo(Struct, frozen=True, kw_only=True):
    """What a worker says of itself on joining. It is stored, so a new field needs a default."""

    id: str
    incarnation: str  # new for each process, to tell a restart from a repeated join
    pid: int
    model: str
    stages: _Count | None  # None leaves the number to placement
    address: str
    coordinator_address: str  # where this worker reaches the coordinator's machine
    port: int  # of its control link
    store_port: int  # open while the group to the next rank forms. Rank 0's is shown as the NCCL port
    public_key: str
    device: str
    gpu_id: str | None  # NCCL cannot join two ranks on one GPU
    free_memory: int
    channel: ChannelWish
    layers: Layers | None = None  # the only ones that it will hold
    other_models: list[str] = []  # that take turns on its device with the first
    tensor_parallel: int = 1  # how many devices, from `device` on, share its stage
    id_lock: str | None = None  # names a lock on its id, which only one live process can hold
    nccl_version: str = ""  # on a GPU. NCCL refuses a peer of another version
    cpus: Cpus | None = None
    host: str = ""  # equal for workers that share a loopback interface, which addresses cannot show
    private_subnet: str | None = None  # of its address, if that is private and is the one that NCCL would use
    invite: str | None = None  # the id of the one that it joined by. The coordinator fills it in
    credential: bytes = b""  # and this digest of what it sends as that invite, which differs between machines
    has_default_id: bool = False  # whose number may differ after a restart

    @property
    def offers(self) -> bool:
        """It has no `--model`, and opens those that the coordinator asks for."""
        return not self.model

    @property
    def nccl_address(self) -> str:
        """One for all its groups, since NCCL keeps to the first interface that a process uses."""
        may_leave_host = self.channel == "distributed" or (self.channel == "auto" and self.private_subnet)
        return self.address if may_leave_host else LOOPBACK

    @property
    def models(self) -> list[str]:
        return [self.model, *self.other_models] if self.model else []


class RequestedModel(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A model that an operator named, for workers that have no `--model`. It is stored."""

    key: str  # what instructions and reports call it. Never used twice, so a name's old and new weights differ in it
    source: str  # as `--model` takes it
    stages: int | None = None
    revision: str | None = None
    dtype: str = "auto"
    quantize: Literal["int8", "int4"] | None = None
    max_model_len: int | None = None
    adapter: str | None = None
    tool_parser: str | None = None


_KEY_ENDING = re.compile(r"#[0-9a-f]{12}\b")


def new_key(name: str) -> str:
    return f"{name}#{uuid.uuid4().hex[:12]}"


def without_keys(text: str) -> str:
    """Puts each requested model's name in place of its key, which users never see."""
    return _KEY_ENDING.sub("", text)


class JoinResponse(Struct, frozen=True):
    """The coordinator's answer to a join."""

    revisions: dict[str, str]  # that each model's other workers serve


class MtpCost(Struct, frozen=True):
    """The bytes that a checkpoint's MTP head adds to the last stage."""

    own_bytes: int
    embedding_bytes: int  # unless the stage is also the first
    per_token: int  # of the cache


class Profile(Struct, frozen=True, kw_only=True):
    """What the model costs on one worker, in that worker's precision.

    Times are for one typical step, of 16 decodes and 32 tokens of a prompt. `/cluster?detail=true` shows it, so
    its encoded names are fixed.
    """

    memory: int  # bytes that its stage may take
    layer_bytes: list[int]  # each layer's weights
    embedding_bytes: int  # on the first stage
    head_bytes: int  # on the last stage
    tied_bytes: int  # counted in both, but held once by a stage that is first and last
    layer_caches: list[CacheCost]
    cache_shape: CacheShape = CacheShape()
    inseparable: list[Layers] = []  # ranges whose layers share keys and values, and so must be on one stage
    score_bytes: int  # that the last stage keeps for prompt logprobs, for each token of its cache
    sampling_bytes: int = 0  # that the last stage keeps for logits and the sampler
    min_cache_tokens: int = field(name="least_tokens")  # the smallest KV cache worth having
    fixed_seconds: _Seconds = 0.0  # of a stage, whatever its layers
    layer_seconds: _Positive  # of the mean layer, for the decodes
    prefill_seconds: _Seconds = 0.0  # that the prompt's tokens add to it, at the rate of a whole chunk
    head_seconds: _Seconds  # with its sampler
    step_bytes: int  # of activations, to the next stage, at most
    hardware: str = ""  # equal for workers that are equally fast unless one is throttled
    share: _Positive = 1.0  # of the wall clock for which it gets a core. The times include the rest.
    has_own_clock: bool = False  # the device timed itself, so the host's noise is not in the times
    is_scaled: bool = False  # the times are another model's, scaled, since the worker was serving when it was asked
    mtp: MtpCost | None = None  # the figures above leave it out, since a stage can do without

    @property
    def mixed_layer_seconds(self) -> float:
        return self.layer_seconds + self.prefill_seconds

    def with_mtp(self) -> "Profile":
        """With the MTP head counted as a part of the LM head."""
        if (mtp := self.mtp) is None:
            return self
        return replace(
            self,
            head_bytes=self.head_bytes + mtp.own_bytes + mtp.embedding_bytes,
            tied_bytes=self.tied_bytes + mtp.embedding_bytes,
            score_bytes=self.score_bytes + mtp.per_token,
            mtp=None,
        )

    def lacks_room_for_mtp(self, layers: Layers) -> bool:
        is_last = layers[1] == len(self.layer_bytes)
        return self.mtp is not None and is_last and self.with_mtp().needs(layers) > self.memory

    def as_loaded(self, layers: Layers) -> "Profile":
        """For a stage of these layers, which takes the MTP head if it has room."""
        return self if self.lacks_room_for_mtp(layers) else self.with_mtp()

    def cuts(self) -> list[int]:
        """The layers at which a stage other than the first may start."""
        inside = {layer for first, end in self.inseparable for layer in range(first + 1, end)}
        return [layer for layer in range(1, len(self.layer_bytes)) if layer not in inside]

    def weight_bytes(self, layers: Layers) -> int:
        first, last = layers[0] == 0, layers[1] == len(self.layer_bytes)
        ends = first * self.embedding_bytes + last * self.head_bytes - (first and last) * self.tied_bytes
        return sum(self.layer_bytes[slice(*layers)]) + ends

    def cache_cost(self, layers: Layers) -> CacheCost:
        last = layers[1] == len(self.layer_bytes)
        return CacheCost.sum([*self.layer_caches[slice(*layers)], CacheCost(last * self.score_bytes)])

    def max_cache_tokens(self, layers: Layers) -> int:
        return self.cache_shape.tokens_within(self.memory - self._fixed_bytes(layers), self.cache_cost(layers))

    def layer_needs(self) -> list[int]:
        """Each layer's weights, with the smallest cache."""
        size = self.cache_shape.size(self.min_cache_tokens)
        return [weights + cache.total(size) for weights, cache in zip(self.layer_bytes, self.layer_caches, strict=True)]

    def needs(self, layers: Layers) -> int:
        return self._fixed_bytes(layers) + self.cache_cost(layers).total(self.cache_shape.size(self.min_cache_tokens))

    def _fixed_bytes(self, layers: Layers) -> int:
        return self.weight_bytes(layers) + (layers[1] == len(self.layer_bytes)) * self.sampling_bytes


def parted(inseparable: Sequence[Layers], layers: Layers) -> Layers | None:
    """A range that a stage of these layers would cut through."""
    return next(((first, end) for first, end in inseparable if any(first < cut < end for cut in layers)), None)


def why_inseparable(ranges: Sequence[Layers]) -> str:
    named = " and ".join(f"{first} to {end - 1}" for first, end in ranges)
    return f"layers {named} share keys and values, and must be on one stage"


class ModelStatus(Struct, frozen=True):
    """How a worker runs one model, and what it holds of it."""

    fingerprint: str
    profile: Profile
    held: Layers | None = None  # in its memory
    offloaded: bool = False  # to host memory, while another model has the device
    dtype: str = "float32"  # that it computes in
    quantization: str | None = None
    backend: str = "reference"
    slow_paths: list[str] = []  # each fast piece that its stage had to do without, and why
    activation_bits: int | None = None
    alias: str | None = None  # its fingerprint with `dtype` spelled out, where that is its device's default
    context_limit: int | None = None  # an earlier release may have stored another under the same fingerprint
    settings: str | None = None  # of its metadata

    def serves(self, metadata: ModelMetadata) -> bool:
        has_context = self.context_limit in (None, metadata.context_limit)
        return has_context and metadata.fingerprint in (self.fingerprint, self.alias)

    def agrees_with(self, metadata: ModelMetadata) -> bool:
        return self.settings in (None, metadata.settings)


class Link(Struct, frozen=True):
    """What a worker found when it dialled a peer."""

    peer: str
    delay: _Seconds | None  # seconds, one way; None if it could not get through
    bandwidth: _Positive | None = None  # bytes a second
    cause: str = ""  # why it could not get through to a relay


class Member(Struct, frozen=True):
    """How to reach one rank of a pipeline."""

    id: str
    address: str
    port: int
    public_key: str
    gpu_id: str | None = None
    cpus: Cpus | None = None  # in an assignment, like the next two
    host: str = ""
    nccl_address: str | None = None  # if it is not `address`


class RelayAddress(Struct, frozen=True):
    """How a worker reaches a relay."""

    id: str
    url: str | None = None  # None for the coordinator's own, which is at the worker's URL for the coordinator
    invite: str | None = None  # the id of the one that it joined by. The coordinator fills it in


class RelayedEdge(Struct, frozen=True):
    relay: RelayAddress
    ticket: str = ""  # admits this worker's end of this edge, in this epoch. Empty for an edge between others

    def __repr__(self) -> str:
        return f"RelayedEdge({self.relay!r})"


class Assignment(Struct, frozen=True, kw_only=True):
    """One worker's rank and layers in one epoch."""

    pipeline: str
    epoch: int  # never used twice by a coordinator's store
    rank: int
    prime_ip: str  # with `nccl_port`, where rank 0's store listens, if its edge has a group
    nccl_port: int
    layers: Layers
    members: list[Member]  # by rank
    channels: list[Channel]  # `channels[r]` carries tensors from rank r to rank r + 1
    silence: float = SILENCE_SECONDS  # after which a neighbour is lost
    relayed: dict[int, RelayedEdge] = {}  # by the edge's source rank. The edge back to rank 0 may be among them

    @property
    def world_size(self) -> int:
        return len(self.members)


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a job's tokens are chosen and reported. It is stored, so a new field needs a default."""

    seed: int
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop: list[str] = []
    stop_ids: list[int] = []  # the model's EOS ids among them, unless the job ignores those
    json_schema: str | None = None
    logprobs: int = 0  # alternatives to report beside each token
    score_prompt: bool = False  # report the prompt's tokens too
    stream: bool = False  # someone may be reading along, so deliver each token as it comes
    skip_special_tokens: bool = True  # they add nothing to the text in which stops are looked for
    rank_prompt: bool = False  # with `score_prompt`, report each one's rank, which takes another pass over the logits

    @property
    def score_depth(self) -> int:
        """How much is computed for each prompt token. What is cached at one depth serves any lesser one."""
        return RANKED if self.rank_prompt else self.logprobs


class SequenceState(Struct, frozen=True, kw_only=True):
    """A sequence and how far it has come: enough for any pipeline to start it or to go on with it."""

    index: int  # among the job's sequences
    choice: int  # with the seed, picks its noise
    prompt: Sequence[int]  # an array on the coordinator, and a list once it is sent
    max_tokens: int
    generated: list[int] = []
    delivered: int = 0  # tokens that the coordinator has, which is the next delta's number
    prompt_index: int = 0  # among the job's prompts, of which several may be equal


class Lease(Struct, frozen=True):
    """A job's unfinished sequences, handed to rank 0."""

    job: str
    sampling: SamplingParams
    sequences: list[SequenceState]
    bulk: bool = False  # batch work, which others go ahead of
    interactive: bool = False  # someone is waiting for it, so it goes ahead of other jobs
    owner: str = ""  # equal for the jobs of one user, who share a prefix cache and one share of the service


class Token(Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: list[tuple[int, float]]  # the likeliest ids with their logprobs, best first
    rank: int = 0  # of a prompt's token in the whole vocabulary, from 1. Only with `rank_prompt`


class Ending(Struct, frozen=True):
    reason: FinishReason
    generated: int  # tokens sampled, for `usage`
    trim: int = 0  # bytes at the end of the last token that belong to a stop
    cached: int = 0  # of its prompt's tokens, those that the prefix cache had
    stop: str | int | None = None  # the `stop` string, or the id other than an EOS, that ended it
    withheld: bytes = b""  # the tokens wholly inside a stop string, as msgpack: as objects they take 15 times as much


class Delta(Struct, frozen=True, array_like=True):
    """More of a sequence's output: its scored prompt if that was asked for, then what it generated."""

    job: str
    index: int
    number: int  # how many tokens came before these, so that a repeat adds nothing
    tokens: list[Token]
    ending: Ending | None = None


class Failure(Struct, frozen=True):
    job: str
    message: str


class Results(Struct, frozen=True):
    """What the last stage posts."""

    epoch: int
    deltas: list[Delta]
    failures: list[Failure]


class ResultsAck(Struct, frozen=True):
    """The coordinator's answer to `Results`."""

    wanted: list[tuple[str, int, int]]  # for each unfinished sequence of the posted jobs: job, index, next number
    settled: list[str]  # jobs whose output is no longer needed


class Capacity(Struct, frozen=True):
    """What a whole pipeline can hold, as rank 0 knows it."""

    sequences: _Count
    cache_tokens: _Count


class GroupFailure(Struct, frozen=True):
    """A NCCL or gloo group that could not form although both its ends were there."""

    edge: tuple[str, str]  # the ids at its ends
    cause: str


class RelayFailure(Struct, frozen=True):
    """The loss of a relayed link, which the relay or the worker at its other end may have caused."""

    relay: str
    peer: str
    had_formed: bool  # the ring


class Report(Struct, frozen=True, kw_only=True):
    """A worker's state."""

    worker: str
    incarnation: str
    serial: int  # reports can overtake each other
    state: WorkerState
    detail: str = ""  # progress, or the cause of a failure
    model_statuses: dict[str, ModelStatus] = {}  # for all its models, before it first says `spare`
    epoch: int | None = None
    capacity: Capacity | None = None
    preparing: tuple[str, Layers] | None = None  # what it was last told to load ahead of an assignment, by model
    prepared: tuple[str, Layers] | None = None  # the last of those whose download is complete, even while it serves
    peers: list[str] = []  # the public keys of those that it was last told to measure
    links: list[Link] = []  # to those that it has dialled so far
    relays: list[RelayAddress] = []  # that it was last told to measure
    relay_links: list[Link] = []  # to those, by their ids
    requested: list[str] = []  # the keys of the requested models that it was last told of
    refusals: dict[str, str] = {}  # why it will not serve some of those. One whose cause passes is taken back
    progress: dict[str, str] = {}  # by key: how far it is with opening one, or with a download beside its epoch
    served: bool = False  # it has been part of a whole ring
    faults: int = 0  # epochs that have lately failed through its own doing, one soon after another
    draining: bool = False  # it wants to hand its work over and stop
    group_failure: GroupFailure | None = None  # in its last epoch, until it begins another
    relay_failure: RelayFailure | None = None  # if that is why it has failed


class Counters(Struct, frozen=True, array_like=True):
    """What a worker has counted as rank 0, over all its epochs. As totals, they survive a lost or repeated poll."""

    prompt_tokens: int = 0  # looked up in the prefix cache
    cached_tokens: int = 0  # found there
    drafts_made: int = 0
    drafts_accepted: int = 0


class StageLoad(Struct, frozen=True, array_like=True):
    """Of a stage that is serving."""

    epoch: int
    busy: float  # the share of the last few seconds in which it was not waiting for work
    worked: float  # seconds, in this epoch
    kv_use: float | None  # the share of blocks that running sequences hold, which only rank 0 knows


class WorkerStats(Struct, frozen=True, kw_only=True):
    """How a worker is doing, for status and metrics. No decision depends on it."""

    memory_used: int  # bytes, on its device
    memory_limit: int
    counters: dict[str, Counters] = {}  # by model
    load: StageLoad | None = None


class Poll(Struct, frozen=True):
    """A worker's heartbeat, answered when there is news for it."""

    report: Report
    held: list[str]  # rank 0's jobs, so that a lost reply strands none
    note: str  # the last one that it was given
    rank0_epoch: int | None = None  # the epoch of which it is rank 0
    stats: WorkerStats | None = None


class Instruction(Struct, frozen=True, kw_only=True):
    action: Literal["run", "continue", "break"]
    assignment: Assignment | None = None  # with `run`: the one to take, or None to give its own up
    model: str = ""  # that the assignment, the wanted metadata or the layers to prepare are of
    note: str = ""  # what the worker is waiting for, or why it must stop
    metadata_wanted: bool = False
    peers: list[Member] | None = None  # to measure, and to be measured by
    relays: list[RelayAddress] | None = None  # to measure
    requested: list[RequestedModel] | None = None  # all that it should have open. It closes any others
    prepare: Layers | None = None  # to load now, for a handover that is coming
    leases: list[Lease] = []
    dropped: list[str] = []  # held jobs that have ended or were cancelled
    promoted: list[str] = []  # held jobs that have become interactive


class MetadataUpload(Struct, frozen=True):
    report: Report
    model: str
    metadata: ModelMetadata


class Part(Struct, frozen=True):
    """The query of a request that carries part of a message. The last part goes to the message's own route."""

    sender: str  # a thread, which sends one message at a time
    message: str
    offset: int
