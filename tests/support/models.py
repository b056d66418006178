"""Tiny random checkpoints on disk, and the unsplit transformers model that every result is held against."""

from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.pytorch_utils import Conv1D

from tests.support.configs import VOCAB_SIZE as VOCAB_SIZE
from tests.support.configs import tiny_config

_TOKENS = 500
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXT = """The capital of France is Paris, and the capital of England is London. Hello, world! How are you today?
Once upon a time there was a little boat on a long canal, and a horse that pulled it with a line from the path.
The quick brown fox jumps over the lazy dog. What is the answer to this question? The answer is that nobody knows.
A user asks and the assistant answers: the system should be helpful, and tell a short story about the weather.
When the morning came, they walked down to the river together, because the water was warm and the light was good.
One, two, three, four, five, six, seven, eight, nine, ten. There are 365 days in a year and 24 hours in a day.
She said that it would be better to write the first part again than to change every other word of the second.
People who work with language models often measure how many tokens each machine can produce in one second."""
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WITH_BOS = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def save_tiny_model(folder, architecture="llama", *, dtype=torch.float32, tokenizer="byte_level", seed=0, **config):
    """Writes a checkpoint of 4 layers and a context of 512, and returns its folder. `config` overrides any field."""
    text_tokenizer = tiny_tokenizer(tokenizer)
    ids = {"bos_token_id": text_tokenizer.bos_token_id, "eos_token_id": text_tokenizer.eos_token_id}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        settings = tiny_config(architecture, **(ids | config))
        model = auto_class(settings).from_config(settings)
        _randomize(getattr(model, "thinker", model))
    model.to(dtype).save_pretrained(folder)
    text_tokenizer.save_pretrained(folder)
    return Path(folder)


def auto_class(config):
    """The class that loads the whole of a checkpoint with this config, any towers included."""
    is_wrapper = type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING
    return AutoModelForMultimodalLM if is_wrapper else AutoModelForCausalLM


@torch.no_grad()
def _randomize(model):
    """The stock initializer leaves logprobs nearly uniform, biases at zero and norms at one, which hides mistakes."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2:
                weight.add_(torch.randn_like(weight), alpha=0.1)
            else:
                inputs = weight.shape[0 if isinstance(module, Conv1D) else -1]
                weight.normal_(std=1.2 * inputs**-0.5)
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear) and head.weight is not model.get_input_embeddings().weight:
        head.weight.mul_(2)


@cache
def tiny_tokenizer(kind="byte_level"):
    return {"byte_level": _byte_level, "sentencepiece": _sentencepiece}[kind]()


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=_TOKENS, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=_CHATML)


def _sentencepiece():
    # The trainer can only reserve the byte tokens as special ones, so its result moves to a fresh tokenizer.
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=_TOKENS, special_tokens=reserved, show_progress=False)
    trained.train_from_iterator(TEXT.splitlines(), trainer)
    tokenizer = Tokenizer(trained.model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="<unk>", bos_token="<s>", eos_token="</s>", chat_template=_WITH_BOS
    )


class Oracle:
    """The whole model in float32, as transformers runs it."""

    def __init__(self, model, attention="eager"):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        config = AutoConfig.from_pretrained(model)
        config = getattr(config, "thinker_config", config)  # the part that writes text, in a model that also speaks
        self.model = auto_class(config).from_pretrained(
            model, config=config, dtype=torch.float32, attn_implementation=attention
        )

    @torch.no_grad()
    def logprobs(self, ids):
        """Row i is the distribution of the token that follows `ids[i]`."""
        return self.model(torch.tensor([list(ids)]), use_cache=False).logits[0].float().log_softmax(-1)

    def greedy(self, ids, count):
        """The next `count` tokens. EOS does not end them."""
        return self.generate(ids, count, lambda logprobs, _: int(logprobs.argmax()))

    def generate(self, ids, count, choose):
        """The next `count` tokens, each from `choose(logprobs, ids so far)`."""

        def force(known, logits):
            token = choose(logits[0].log_softmax(-1), known[0].tolist())
            return torch.nn.functional.one_hot(torch.tensor([token]), logits.shape[1]).float()

        prompt = torch.tensor([list(ids)])
        settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "logits_processor": [force]}
        return self.model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)[0, len(ids) :].tolist()
