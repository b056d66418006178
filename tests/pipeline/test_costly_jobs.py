"""What one job can cost the last stage in a step, by a clock that only grammars advance."""

import json
from collections import Counter, defaultdict
from concurrent.futures import Future

import pytest
import torch

from tests.pipeline.test_output_processor import noise
from tests.pipeline.test_speculation import SCHEMA, Ring, alone
from tests.support.messages import make_metadata
from towline.comm.frames import NewSequence, Span, Step
from towline.comm.messages import Lease, SamplingParams, SequenceState
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.grammar import Grammar, GrammarCompiler
from towline.pipeline.sampling.output_processor import BUDGET_SECONDS, OutputProcessor
from towline.pipeline.scheduler.cache_manager import Limits
from towline.pipeline.spec_decode.speculator import Speculator

ENUM = json.dumps({"enum": [f"v{number}" for number in range(14_000)]})


@pytest.fixture(scope="module")
def metadata(tiny_model):
    return read_metadata(Checkpoint(str(tiny_model)))


@pytest.fixture
def compiled(monkeypatch):
    """The schemas that were compiled. Each is ready at once."""
    schemas, compile = [], GrammarCompiler.compile

    def at_once(compiler, schema):
        schemas.append(schema)
        (future := compile(compiler, schema)).result()
        return future

    monkeypatch.setattr(GrammarCompiler, "compile", at_once)
    return schemas


class Clock:
    """Each call of the named methods of `Grammar` takes 0.4 of the budget."""

    def __init__(self, monkeypatch, *methods):
        self.calls = 0
        for name in methods:
            monkeypatch.setattr(Grammar, name, self._counted(getattr(Grammar, name)))

    def __call__(self):
        return self.calls * 0.4 * BUDGET_SECONDS

    def _counted(self, method):
        def counted(*arguments):
            self.calls += 1
            return method(*arguments)

        return counted


def new_sequences(job, numbers, prompt=(5,), generated=(), owner="", **settings):
    sampling = SamplingParams(seed=0, stream=True, **settings)
    fields = {"prompt": list(prompt), "max_tokens": 1000, "generated": list(generated), "delivered": len(generated)}
    return [
        NewSequence(number, job, sampling, SequenceState(index=number, choice=number, **fields), owner=owner)
        for number in numbers
    ]


def first_step(processor, started, metadata):
    lengths = {each.sequence: len(each.state.prompt + each.state.generated) for each in started}
    spans = [Span(number, end - 1, end, [0] * end) for number, end in lengths.items()]
    return processor.process(Step(0, spans, started), noise(len(spans), metadata.vocab_size))


def sampled(result):
    assert not result.failures
    return [sample.sequence for sample in result.output.samples]


def test_a_schema_is_compiled_once_for_all_of_a_jobs_choices(metadata, compiled):
    processor = OutputProcessor(torch.clone, metadata, num_blocks=1, clock=lambda: 0.0)
    assert sampled(first_step(processor, new_sequences("a", range(128), json_schema=ENUM), metadata)) == list(
        range(128)
    )
    assert compiled == [ENUM]


def test_others_are_sampled_while_a_schema_compiles(metadata, monkeypatch):
    pending, ready = Future(), GrammarCompiler(metadata).compile(ENUM).result()
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *_: pending)
    processor = OutputProcessor(torch.clone, metadata, num_blocks=1)
    started = new_sequences("a", [0], json_schema=ENUM) + new_sequences("b", [1])
    assert sampled(first_step(processor, started, metadata)) == [1]
    pending.set_result(ready)
    assert sampled(processor.process(Step(1, []), None)) == [0]


@pytest.mark.parametrize("costly", ["token_mask", "advance"])
def test_a_costly_grammar_takes_only_its_budget_of_a_step_and_jobs_take_turns(metadata, compiled, monkeypatch, costly):
    processor = OutputProcessor(torch.clone, metadata, num_blocks=1, clock=(clock := Clock(monkeypatch, costly)))
    started = new_sequences("many", range(30), json_schema=ENUM) + new_sequences("few", [30], json_schema=ENUM)
    steps = [sampled(first_step(processor, started + new_sequences("plain", [31]), metadata))]
    assert {30, 31} < set(steps[0]) and clock.calls == 3
    steps += [sampled(processor.process(Step(number, []), None)) for number in range(1, 12)]
    assert Counter(number for step in steps for number in step) == Counter(range(32))
    assert max(map(len, steps[1:])) == 3


def test_owners_take_turns_at_costly_grammars_before_their_jobs_do(metadata, compiled, monkeypatch):
    processor = OutputProcessor(torch.clone, metadata, num_blocks=1, clock=Clock(monkeypatch, "token_mask"))
    schema = json.dumps({"enum": ["a", "b"]})
    started = [new for number in range(8) for new in new_sequences(f"job {number}", [number], json_schema=schema)]
    started += new_sequences("few", [8, 9], owner="other", json_schema=schema)
    steps = [sampled(first_step(processor, started, metadata)), sampled(processor.process(Step(1, []), None))]
    assert steps == [[0, 8, 1], [9, 2, 3]]


def test_a_resumed_grammar_replays_its_long_text_over_several_steps(metadata, compiled, monkeypatch):
    processor = OutputProcessor(torch.clone, metadata, num_blocks=1, clock=(clock := Clock(monkeypatch, "replay_some")))
    text = [metadata.token_bytes.index(piece) for piece in (b'"', *[b"a"] * 200)]
    started = new_sequences("long", [0], generated=text, json_schema='{"type": "string"}') + new_sequences("plain", [1])
    assert (sampled(first_step(processor, started, metadata)), clock.calls) == ([1], 3)
    assert [number for step in range(1, 6) for number in sampled(processor.process(Step(step, []), None))] == [0]


def test_the_cached_logprobs_of_many_choices_are_delivered_over_several_steps():
    ticks = iter(range(10**6))
    processor = OutputProcessor(
        torch.clone, make_metadata(), num_blocks=64, clock=lambda: next(ticks) * 0.2 * BUDGET_SECONDS
    )
    prompt, blocks = [7] * 1024, list(range(64))
    first, *others = new_sequences("a", range(20), prompt, score_prompt=True, logprobs=2, temperature=0)
    results = [processor.process(Step(0, [Span(0, 0, 1024, blocks)], [first]), noise(1024))]
    spans = [Span(each.sequence, 1023, 1024, blocks) for each in others]
    results.append(processor.process(Step(1, spans, others), noise(1024)[-1:].repeat(len(spans), 1)))
    results += [processor.process(Step(number, []), None) for number in range(2, 40)]
    said = defaultdict(list)
    for result in results:
        assert sum(len(delta.tokens) for delta in result.deltas) < 2048
        for delta in result.deltas:
            said[delta.index] += delta.tokens
    assert len(said[0]) == 1025 and list(said.values()) == [said[0]] * 20


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("blocks", [100, 8], ids=["", "with preemption"])
def test_waiting_for_a_turn_changes_no_token(metadata, compiled, monkeypatch, stages, blocks):
    states = [SequenceState(index=n, choice=n, prompt=[5, 6], max_tokens=100) for n in range(6)]
    leases = [
        Lease(job, SamplingParams(seed=seed, json_schema=json.dumps(SCHEMA)), states) for seed, job in enumerate("ab")
    ]
    expected = alone(leases[0], metadata) | alone(leases[1], metadata)
    ring = Ring(Limits(blocks, max_num_sequences=12, chunk_size=64, num_stages=stages), Speculator(), metadata)
    ring.processor = OutputProcessor(torch.clone, metadata, blocks, Clock(monkeypatch, "token_mask", "advance"))
    for lease in leases:
        ring.scheduler.add(lease)
    ring.drain()
    assert ring.said == expected


def test_an_object_with_as_many_optional_properties_as_a_schema_may_have_is_followed(metadata):
    schema = {"type": "object", "properties": {f"p{number}": {"const": 1} for number in range(990)}}
    schema |= {"additionalProperties": False, "required": ["p989"]}
    states = [SequenceState(index=0, choice=0, prompt=[5], max_tokens=12)]
    *tokens, _ = alone(Lease("a", SamplingParams(seed=0, json_schema=json.dumps(schema)), states), metadata)["a", 0]
    assert b"".join(metadata.generated_bytes(token.id) for token in tokens).startswith(b'{"p')
