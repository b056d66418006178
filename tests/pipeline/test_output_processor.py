import json

import pytest
import torch

from tests.support.messages import make_metadata
from towline.comm.frames import NewSequence, Sample, Span, Step
from towline.comm.messages import Ending, SamplingParams, SequenceState
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.sampling.output_processor import OutputProcessor


def new_sequence(sequence, prompt, max_tokens=4, generated=(), delivered=0, **settings):
    state = SequenceState(
        index=0, choice=0, prompt=list(prompt), max_tokens=max_tokens, generated=list(generated), delivered=delivered
    )
    return NewSequence(sequence, f"job-{sequence}", SamplingParams(seed=0, stream=True, **settings), state)


def noise(rows, width=256, seed=0):
    """Activations that serve as their own logits."""
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))


def run(metadata, started):
    """Generates from logits that depend only on position, and returns the ids and the ending."""
    processor = OutputProcessor(torch.clone, metadata, num_blocks=16)
    table = noise(256, metadata.vocab_size)
    start, end, new_sequences, ids = 0, len(started.state.prompt + started.state.generated), [started], []
    while True:
        result = processor.process(Step(0, [Span(0, start, end, list(range(16)))], new_sequences), table[start:end])
        while not result.output.samples:  # its schema is still being compiled
            result = processor.process(Step(0, []), None)
        assert not result.failures
        ids += [token.id for delta in result.deltas for token in delta.tokens]
        if result.output.samples == [Sample(0, None)]:
            return ids, result.deltas[0].ending
        start, end, new_sequences = end, end + 1, []


def test_a_shared_prefix_is_scored_without_running_the_lm_head_again():
    rows = []
    processor = OutputProcessor(
        lambda hidden: rows.append(len(hidden)) or hidden.clone(), make_metadata(), num_blocks=4
    )
    hidden, other = noise(20), noise(4, seed=1)
    first, second = list(range(20)), [*range(16), 50, 51, 52, 53]
    settings = {"max_tokens": 0, "score_prompt": True, "logprobs": 2}
    cold = processor.process(Step(0, [Span(0, 0, 20, [0, 1])], [new_sequence(0, first, **settings)]), hidden).deltas[0]
    warm = processor.process(Step(1, [Span(1, 16, 20, [0, 2])], [new_sequence(1, second, **settings)]), other).deltas[0]
    assert warm.tokens[:16] == cold.tokens[:16]
    expected = torch.cat([hidden[15:16], other[:3]]).log_softmax(-1)[range(4), second[16:]]
    assert [token.logprob for token in warm.tokens[16:]] == expected.tolist()
    assert rows == [19, 4]


def test_ranks_are_computed_only_on_request_and_are_then_cached_with_every_alternative():
    rows, hidden, prompt = [], noise(20), list(range(20))
    processor = OutputProcessor(
        lambda hidden: rows.append(len(hidden)) or hidden.clone(), make_metadata(), num_blocks=2
    )

    def score(start, **settings):
        new = new_sequence(0, prompt, 0, score_prompt=True, **settings)
        return processor.process(Step(0, [Span(0, start, 20, [0, 1])], [new]), hidden[start:]).deltas[0].tokens[1:]

    order = hidden.argsort(descending=True).tolist()[:-1]
    assert {token.rank for token in score(0, logprobs=2)} == {0}
    assert [token.rank for token in score(16, rank_prompt=True)] == [
        row.index(at) + 1 for at, row in enumerate(order, 1)
    ]
    assert [[id for id, _ in token.top] for token in score(16, logprobs=20)] == [row[:20] for row in order]
    assert rows == [19, 19, 3]
    assert {token.rank for token in score(16)} == {0}


def test_a_scored_prompt_is_sampled_from_in_the_same_pass_of_the_lm_head():
    rows, hidden = [], noise(5)
    processor = OutputProcessor(
        lambda hidden: rows.append(len(hidden)) or hidden.clone(), make_metadata(), num_blocks=1
    )
    step = Step(0, [Span(0, 0, 5, [0])], [new_sequence(0, range(1, 6), 1, score_prompt=True, temperature=0)])
    last = processor.process(step, hidden).deltas[0].tokens[-1]
    assert (last.logprob, last.id) == tuple(each.item() for each in hidden.log_softmax(-1)[-1].max(0))
    assert rows == [5]


def test_a_reused_block_forgets_its_logprobs():
    processor = OutputProcessor(torch.clone, make_metadata(), num_blocks=1)
    for sequence in range(2):
        hidden = noise(3, seed=sequence)
        step = Step(sequence, [Span(sequence, 0, 3, [0])], [new_sequence(sequence, [1, 2, 3], 0, score_prompt=True)])
        scores = [token.logprob for token in processor.process(step, hidden).deltas[0].tokens]
        assert scores == [None, *hidden.log_softmax(-1)[[0, 1], [2, 3]].tolist()]


def test_a_sequence_that_is_not_a_number_fails_alone():
    hidden = noise(2)
    hidden[0] = torch.nan
    step = Step(0, [Span(0, 0, 1, [0]), Span(1, 0, 1, [1])], [new_sequence(0, [1], top_p=0.5), new_sequence(1, [1])])
    result = OutputProcessor(torch.clone, make_metadata(), num_blocks=2).process(step, hidden)
    assert [failure.job for failure in result.failures] == ["job-0"]
    assert [delta.job for delta in result.deltas] == ["job-1"]
    assert Sample(0, None) in result.output.samples


@pytest.mark.parametrize("delivered", [1, 4, 5, 6, 12])
def test_a_resumed_sequence_delivers_just_the_rest(delivered):
    prompt, settings = [9, 8, 7, 6, 5], {"max_tokens": 20, "score_prompt": True, "frequency_penalty": 1.0}
    whole, ending = run(make_metadata(), new_sequence(0, prompt, **settings))
    resumed = new_sequence(0, prompt, generated=whole[5:delivered], delivered=delivered, **settings)
    assert run(make_metadata(), resumed) == (whole[delivered:], ending)
    assert ending == Ending("length", 20)


def test_a_schema_is_followed_even_after_a_resume(tiny_model):
    metadata = read_metadata(Checkpoint(str(tiny_model)))
    properties = {"ok": {"type": "boolean"}, "city": {"enum": ["Paris", "Köln"]}}
    schema = {"type": "object", "properties": properties, "required": ["ok", "city"], "additionalProperties": False}
    settings = {"max_tokens": 100, "json_schema": json.dumps(schema)}
    ids, ending = run(metadata, new_sequence(0, [5], **settings))
    value = json.loads(b"".join(map(metadata.generated_bytes, ids)))
    assert (type(value["ok"]), value["city"] in ("Paris", "Köln"), ending.reason) == (bool, True, "stop")
    assert run(metadata, new_sequence(0, [5], generated=ids[:4], delivered=4, **settings)) == (ids[4:], ending)


def test_a_long_prompts_logits_are_computed_a_slice_at_a_time():
    rows = []
    processor = OutputProcessor(
        lambda hidden: rows.append(len(hidden)) or hidden.clone(), make_metadata(), num_blocks=64
    )
    step = Step(
        0, [Span(0, 0, 1024, list(range(64)))], [new_sequence(0, [7] * 1024, 0, score_prompt=True, logprobs=20)]
    )
    assert len(processor.process(step, noise(1024)).deltas[0].tokens) == 1024
    assert (max(rows), sum(rows)) == (64, 1023)
