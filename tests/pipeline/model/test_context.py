"""How long a sequence may be: by the config, by YaRN, and by --max-model-len."""

import copy

import pytest
from transformers import CONFIG_MAPPING

from tests.pipeline.model.driver import load, random_sequences, run_step, worst_error
from tests.pipeline.model.editing import edit_json
from tests.support.models import Oracle, save_tiny_model
from towline.comm.frames import Span
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.checkpoint.context import check_max_model_len, default_context
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
PLAIN = {"rope_type": "default"}
LONGROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [4.0] * 64}


def config_of(architecture, **settings):
    """Copies, since transformers fills its defaults into the dictionaries that it is given."""
    return CONFIG_MAPPING[architecture](**copy.deepcopy({"max_position_embeddings": 40} | settings))


@pytest.mark.parametrize(
    ("architecture", "settings", "context"),
    [
        ("qwen3", {"rope_scaling": YARN}, 128),
        ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}}, 128),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, 160),
        ("qwen3", {"rope_parameters": YARN | {"factor": 1.0}}, 40),
        ("deepseek_v3", {"rope_parameters": YARN, "max_position_embeddings": 128}, 128),
        ("gpt_oss", {"max_position_embeddings": 131072}, 131072),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, 40),
        ("olmo3", {"rope_parameters": {"full_attention": YARN, "sliding_attention": PLAIN}}, 128),
        ("olmo3", {"rope_parameters": {"full_attention": PLAIN, "sliding_attention": YARN}}, 40),
        ("gpt2", {"rope_parameters": YARN}, 40),
    ],
)
def test_yarn_lengthens_a_context_once_and_only_where_it_applies(architecture, settings, context):
    assert default_context(config_of(architecture, **settings)) == context


@pytest.mark.parametrize("architecture", ["qwen3", "mistral3"])
def test_logprobs_past_the_old_context_match_once_yarn_is_added(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture, max_position_embeddings=40, num_hidden_layers=2)
    with edit_json(tmp_path / "config.json") as config:
        text = config.get("text_config", config)
        text |= {"rope_theta": text.pop("rope_parameters")["rope_theta"], "rope_scaling": YARN}
    assert read_metadata(Checkpoint(str(tmp_path))).context_limit == 128
    assert worst_error([load(tmp_path, (0, 2))], Oracle(tmp_path), random_sequences((128, 9))) < 2e-3


def test_scaling_that_would_make_transformers_forget_the_rotary_base_is_refused(folder):
    with edit_json(folder / "config.json") as config:
        config["rope_parameters"]["rope_theta"], config["rope_scaling"] = 1e6, YARN
    with pytest.raises(ModelError, match="Move the scaling's settings into rope_parameters"):
        read_metadata(Checkpoint(str(folder)))


def test_a_shorter_context_bounds_the_stage_and_changes_no_result(llama):
    stage = load(Checkpoint(str(llama), max_model_len=16), (0, 4))
    assert worst_error([stage], Oracle(llama), random_sequences((16, 3))) < 2e-3
    with pytest.raises(ValueError, match="context limit of 16"):
        run_step([stage], [Span(0, 0, 17, [0, 1])], random_sequences([17]))


def test_the_fingerprint_changes_with_the_context_and_only_then(llama):
    default, same, shorter = (read_metadata(Checkpoint(str(llama), max_model_len=each)) for each in (None, 512, 100))
    assert same == default
    assert (shorter.context_limit, shorter.fingerprint != default.fingerprint) == (100, True)


@pytest.mark.parametrize(
    ("architecture", "settings", "words"),
    [
        ("llama", {}, "trained for 40 tokens. Give 40 or less. .* with YaRN"),
        ("llama", {"rope_parameters": YARN}, "trained for 128 tokens.* raise YaRN's factor"),
        ("llama", {"rope_parameters": LONGROPE, "max_position_embeddings": 512}, "past 32 tokens its rotary scaling"),
        ("gpt2", {}, "it has positions for 40 tokens. Give 40 or less.$"),
        ("mistral3", {"text_config": {"max_position_embeddings": 40}}, "to the text_config of its config.json"),
    ],
)
def test_a_context_that_the_model_cannot_reach_is_refused(architecture, settings, words):
    with pytest.raises(ModelError, match=f"Cannot serve m with --max-model-len 200: .*{words}"):
        check_max_model_len("m", config_of(architecture, **settings), 200)


def test_a_config_that_states_no_context_takes_any(tmp_path):
    save_tiny_model(tmp_path, "mamba2")
    assert read_metadata(Checkpoint(str(tmp_path))).context_limit == 2048
    assert read_metadata(Checkpoint(str(tmp_path), max_model_len=100_000)).context_limit == 100_000


@pytest.mark.parametrize("architecture", ["mistral3", "qwen3_5"])
def test_yarn_at_the_top_of_a_wrappers_config_is_refused_with_its_right_place(tmp_path, architecture):
    with edit_json(save_tiny_model(tmp_path, architecture) / "config.json") as config:
        config["rope_scaling"] = YARN
    with pytest.raises(ModelError, match="Move them into text_config"):
        Checkpoint(str(tmp_path))
    with edit_json(tmp_path / "config.json") as config:
        config["text_config"]["rope_parameters"] |= config.pop("rope_scaling") | {"factor": 32.0}
    assert Checkpoint(str(tmp_path)).context_limit == 1024


def test_a_config_with_an_old_name_for_its_rotary_settings_opens_quietly(tmp_path, recwarn):
    with edit_json(save_tiny_model(tmp_path, "kimi_linear") / "config.json") as config:
        config["rope_scaling"] = None
    recwarn.clear()
    Checkpoint(str(tmp_path))
    assert not recwarn.list
