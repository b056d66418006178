"""Long texts get the ids that one call would give, and the work on any text is bounded."""

import random

import pytest
from tokenizers import Tokenizer

from tests.support.models import TEXT
from tests.support.tokenizers import KINDS, MARKS, SPECIAL, WORDS, model_of, save_with_tokenizer
from towline.coordinator.errors import ApiError
from towline.coordinator.protocol import model as model_module
from towline.coordinator.protocol.bodies import Message

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
RUNS = [" ", "=", "1", "a", "\n", "🍵", "ab ", " \n", "e\u0301", "\ufb01", "\t"]


@pytest.fixture(scope="module", params=KINDS)
def metadata(request, tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("plain"), "byte_level")


@pytest.fixture
def calls(monkeypatch):
    """The length of each text that a model hands to its tokenizer."""
    lengths = []

    class Watched:
        def __init__(self, tokenizer):
            self.__dict__["real"] = tokenizer

        from_str = classmethod(lambda cls, text: cls(Tokenizer.from_str(text)))

        def __getattr__(self, name):
            return getattr(self.real, name)

        def __setattr__(self, name, value):
            setattr(self.real, name, value)

        def encode_batch(self, texts, **options):
            lengths.extend(map(len, texts))
            assert max(lengths) < 600_000
            return self.real.encode_batch(texts, **options)

    monkeypatch.setattr(model_module, "Tokenizer", Watched)
    return lengths


def test_a_long_text_has_the_ids_of_one_call(metadata):
    model, whole = model_of(metadata, context_limit=10**6), Tokenizer.from_str(metadata.tokenizer_json)
    draw = random.Random(0)
    for _ in range(5):
        parts = [TEXT[draw.randrange(900) :] * draw.randint(1, 5) for _ in range(3)]
        parts += [run * draw.choice([2, 300, 9001]) for run in draw.choices(RUNS, k=6)]
        parts += draw.choices([*SPECIAL, *MARKS, *WORDS], k=4)
        draw.shuffle(parts)
        text = "A" + "".join(parts)
        ids = model.encode(text)
        assert ids == whole.encode(text).ids
        assert (b"".join(model.split(text)), len(model.split(text))) == (text.encode(), len(ids))


@pytest.mark.parametrize("end", ["", "\nword", "word", "<|user|>"])
def test_the_end_of_a_long_run_of_spaces_decides_its_start(metadata, end):
    text = "word\n" + " " * 30_001 + end
    assert (
        model_of(metadata, context_limit=10**6).encode(text)
        == Tokenizer.from_str(metadata.tokenizer_json).encode(text).ids
    )


@pytest.mark.parametrize("character", [" ", "="])
def test_a_text_of_long_tokens_that_just_fits_is_taken_in_small_windows(plain, calls, character):
    text = character * 700_000
    ids = Tokenizer.from_str(plain.tokenizer_json).encode(text).ids
    assert model_of(plain, context_limit=len(ids)).encode(text) == ids
    assert max(calls) < 20_000


@pytest.mark.parametrize("context", [512, 131_072])
def test_megabytes_of_emoji_are_refused_after_little_more_than_a_context_of_them(plain, calls, context):
    model = model_of(plain, context_limit=context, chat_template=CHATML)
    text = "🍵" * 2_400_000
    chat = [Message(role="user", content=text[:1_900_000])]
    for encode in (lambda: model.encode(text), lambda: model.encode_chat(chat)):
        calls.clear()
        with pytest.raises(ApiError) as refusal:
            encode()
        assert refusal.value.problem.code == "context_length_exceeded"
        assert 0 < sum(calls) < context / 2 + 20_000


@pytest.mark.parametrize("field", ["content", "name"])
def test_a_chat_of_too_many_characters_is_refused_unrendered(plain, field):
    model = model_of(plain, chat_template="{{ raise_exception('Rendered') }}")
    with pytest.raises(ApiError, match="2,000,000 characters"):
        model.encode_chat([Message(role="assistant", **{field: " " * 1_000_000})] * 2)


def test_a_chat_with_most_of_unicode_in_it_is_refused(plain):
    model = model_of(plain, chat_template="{{ messages[0].content[:9] }}")
    with pytest.raises(ApiError, match="100,000 different characters"):
        model.encode_chat([Message(role="user", content="<" + "".join(map(chr, range(0x10000, 0x30000))))])


def test_control_tokens_that_are_too_long_as_text_are_refused(plain):
    model = model_of(plain, context_limit=10_000, chat_template=CHATML)
    with pytest.raises(ApiError, match="maximum context length"):
        model.encode_chat([Message(role="user", content="<|im_start|>" * 9000)])


def test_a_stretch_that_cannot_be_read_in_windows_is_refused(tmp_path, calls):
    model = model_of(save_with_tokenizer(tmp_path, "sentencepiece"))
    assert len(model.encode("<|user|>" + " " * 100_000)) == 2  # the token takes the spaces after it
    with pytest.raises(ApiError, match="makes no break"):
        model.encode("<|user|>" + " " * 1_000_000)


def test_splitting_a_normalised_prompt_reads_it_once(plain):
    class Counted(str):
        read = 0

        def __getitem__(self, key):
            Counted.read += len(part := super().__getitem__(key))
            return part

    text = Counted("\ufb01 " * 3000)
    assert b"".join(model_of(plain, context_limit=10**5).split(text)) == text.encode()
    assert Counted.read < 5 * len(text)


@pytest.mark.parametrize(
    ("turn", "complaint"),
    [
        ("{% for other in messages %}{% endfor %}", "more than 500,000 steps"),
        ("{{ messages[0].content * 1000 }}", "maximum context length"),
    ],
)
def test_rendering_is_bounded(plain, turn, complaint):
    model = model_of(plain, chat_template="{% for m in messages %}" + turn + "{% endfor %}")
    with pytest.raises(ApiError, match=complaint):
        model.encode_chat([Message(role="user", content="Hi")] * 2100)


def test_the_tokenizer_routes_refuse_what_is_past_their_limits(served):
    longest = served.post("/tokenize", {"prompt": "<|endoftext|>"}).json()["tokens"]
    refusal = served.post("/detokenize", {"tokens": longest * 1_450_000})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "tokens")
    refusal = served.post("/tokenize", {"prompt": "🍵" * 300_000})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt")
    document = served.post("/tokenize", {"prompt": TEXT * 20}).json()
    assert document["count"] > document["max_model_len"]
    assert served.post("/detokenize", {"tokens": document["tokens"]}).json() == {"prompt": TEXT * 20}


def test_a_model_is_listed_with_the_fingerprint_of_its_replies(served):
    fingerprint = served.post("/v1/completions", {"prompt": "a", "max_tokens": 1}).json()["system_fingerprint"]
    (listed,) = served.get("/v1/models").json()["data"]
    assert listed["system_fingerprint"] == served.get(f"/v1/models/{listed['id']}").json()["system_fingerprint"]
    assert listed["system_fingerprint"] == fingerprint
