"""The text model of a multimodal checkpoint, against the whole of it."""

import json
import re
import shutil
from functools import cache

import pytest
import torch

from tests.pipeline.model.driver import CPU, load, load_pipeline, random_sequences, worst_error
from tests.pipeline.model.editing import edit_json, edit_tensors
from tests.support.configs import short_attention
from tests.support.hub import REPOSITORY
from tests.support.models import Oracle, save_tiny_model
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.memory_estimate import estimate
from towline.pipeline.model.meta_model import build_meta_model
from towline.pipeline.model.metadata import read_metadata
from towline.pipeline.stage import StageOptions

# The last ids stand for images and sounds.
SEQUENCES = [*random_sequences((21, 3)), list(range(504, 512))]
TEXT_TENSOR = re.compile(r"language_model|lm_head")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(architecture):
        settings = short_attention(architecture)
        return save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, **settings)

    return save


@pytest.fixture
def wrapper(saved, tmp_path):
    """A copy to change."""
    return shutil.copytree(saved("mistral3"), tmp_path / "model")


def error_of(folder, expected=None, backend="reference"):
    return worst_error(load_pipeline(folder, (0, 2, 4), backend=backend), Oracle(expected or folder), SEQUENCES)


def metadata_of(folder):
    return read_metadata(Checkpoint(str(folder)))


@pytest.mark.parametrize("architecture", ["gemma3", "qwen2_5_vl", "qwen3_5", "qwen3_omni_moe", "qwen3_vl_moe"])
def test_the_text_model_matches_the_whole(saved, architecture):
    assert error_of(saved(architecture)) < 2e-3


def test_a_wrapper_with_positions_in_three_dimensions_runs_on_the_fast_path(saved):
    stages = load_pipeline(saved("qwen3_vl"), (0, 2, 4))
    assert worst_error(stages, Oracle(saved("qwen3_vl")), SEQUENCES) < 2e-3
    assert stages[-1].model.fast_logits != stages[-1].model.outer.logits


def test_a_placeholder_id_in_a_prompt_is_embedded_as_the_wrapper_does_it(tmp_path):
    save_tiny_model(tmp_path, "gemma4_unified", image_token_id=7)
    model = load(tmp_path, (0, 1), backend="reference").model
    ids, positions = torch.tensor([6, 7, 0]), torch.arange(3)
    _, placeholder, padding = embedded = model.fast_embed(ids, positions)
    assert torch.equal(embedded, model.outer.embed(ids, positions))
    assert torch.equal(placeholder, padding)


def test_tensors_may_have_the_names_of_the_modules(saved, wrapper):
    with edit_tensors(wrapper) as tensors:
        assert "language_model.model.norm.weight" in tensors
        for key in list(tensors):
            name = key.replace("language_model.model.", "model.language_model.").replace("language_model.lm_", "lm_")
            tensors[name] = tensors.pop(key)
    assert error_of(wrapper, saved("mistral3")) < 2e-3


@pytest.mark.parametrize("has_head", [True, False])
@pytest.mark.parametrize("architecture", ["mistral3", "qwen3_5"])
def test_where_the_two_configs_disagree_the_head_is_tied_unless_it_is_stored(tmp_path, architecture, has_head):
    save_tiny_model(tmp_path, architecture, tie_word_embeddings=not has_head)
    with edit_json(tmp_path / "config.json") as config:
        config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"] = True, False
    (profile,) = estimate(Checkpoint(str(tmp_path)), StageOptions(CPU, backend="reference"), [0])
    assert (profile.tied_bytes == 0) == has_head


def test_the_tower_is_neither_downloaded_nor_held(saved, hub):
    hub.publish(saved("mistral3"))
    checkpoint = Checkpoint(REPOSITORY)
    ranges = {key: checkpoint.stored(key).byte_range for key in checkpoint.tensor_files}
    text = [span for key, span in ranges.items() if TEXT_TENSOR.search(key)]
    others = [span for span in ranges.values() if span not in text]
    hub.weights_sent, hub.ranges = 0, []
    stage = load(checkpoint, (0, 4), backend="reference")
    asked = [tuple(map(int, re.findall(r"\d+", each))) for each in hub.ranges]
    assert others
    assert not [span for span in others for first, last in asked if span.start <= last and first < span.end]
    assert hub.weights_sent == sum(span.size for span in text)
    held = {name: each for name, each in stage.model.module.state_dict().items() if not TEXT_TENSOR.search(name)}
    assert all(each.untyped_storage().nbytes() <= each.itemsize for each in held.values())
    assert not any("vision_tower" in name for name, _ in stage.model.module.named_buffers())


def test_a_tower_with_as_many_layers_and_wider_floats_is_not_taken_for_the_text_model(tmp_path):
    tower = {"num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256, "head_dim": 16}
    save_tiny_model(tmp_path, "mistral3", dtype=torch.bfloat16)
    options = StageOptions(CPU)
    (before,) = estimate(Checkpoint(str(tmp_path)), options, [0])
    with edit_json(tmp_path / "config.json") as config, edit_tensors(tmp_path) as tensors:
        config["vision_config"] |= tower
        tensors |= {f"vision_tower.more.{index}.weight": torch.zeros(2, 2) for index in range(99)}
    assert build_meta_model(Checkpoint(str(tmp_path))).layers_name == "model.language_model.layers"
    assert estimate(Checkpoint(str(tmp_path)), options, [0]) == [before]


def test_a_quantised_wrapper_matches_its_decoded_weights(saved, tmp_path):
    from tests.support.quantized import Compressed, write_quantized  # it needs packages that the GPU check does without

    writer = Compressed("pack-quantized", num_bits=4, group_size=32)
    settings = writer.settings | {"ignore": ["re:vision_tower.*", "language_model.lm_head"]}
    packed, decoded = write_quantized(saved("mistral3"), tmp_path, {r"language.*_proj\.weight": writer}, settings)
    assert error_of(packed, decoded) < 2e-3


def test_fp8_experts_that_are_stored_transposed_match_their_decoded_weights(tmp_path):
    from tests.support.quantized import BlockFp8, write_quantized

    source = save_tiny_model(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=96)
    with edit_tensors(source) as tensors:
        for key in [key for key in tensors if key.endswith("experts.down_proj") and tensors[key].shape[1] == 64]:
            for name in key, key.replace("down_proj", "gate_up_proj"):
                tensors[name] = tensors[name].mT.contiguous()
        assert tensors["model.language_model.layers.1.mlp.experts.down_proj"].shape == (4, 96, 64)
    packed, decoded = write_quantized(source, tmp_path, {r".*experts\.\w+_proj": BlockFp8((32, 32))})
    assert error_of(packed, decoded) < 2e-3


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_the_chat_template_may_be_the_processors(wrapper, hub, file):
    (wrapper / "chat_template.jinja").unlink()
    (wrapper / file).write_text(json.dumps({"chat_template": "{{ messages[0].content }}", "patch_size": 14}))
    hub.publish(wrapper)
    assert metadata_of(REPOSITORY).chat_template == "{{ messages[0].content }}"


def test_a_processors_other_settings_are_no_part_of_the_fingerprint(wrapper):
    (wrapper / "chat_template.jinja").unlink()
    before = metadata_of(wrapper).fingerprint
    (wrapper / "processor_config.json").write_text('{"patch_size": 14}')
    assert metadata_of(wrapper).fingerprint == before


def test_eos_ids_are_found_however_deep_the_text_config_lies(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_omni_moe"), tmp_path / "model")
    with edit_json(folder / "config.json") as config:
        config["thinker_config"]["text_config"]["eos_token_id"] = [7, 9]
    assert {7, 9} <= set(metadata_of(folder).eos_ids)
