"""A model's own code runs only when it is trusted, and then has to pass the same checks as any other."""

import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils

from tests.pipeline.model.driver import load, random_sequences, run_sequences
from tests.pipeline.model.editing import edit_json
from tests.support.hub import REPOSITORY
from tests.support.messages import make_profile
from towline.pipeline.backends.registry import create_platform
from towline.pipeline.checkpoint.checkpoint import Checkpoint
from towline.pipeline.errors import ModelError
from towline.pipeline.model.metadata import read_metadata
from towline.worker.model_manager import ModelManager
from towline.worker.options import WorkerOptions

CONFIG = """
from transformers import LlamaConfig

open({marker!r}, "w").close()

class HomemadeConfig(LlamaConfig):
    model_type = "homemade"
"""
MODEL = """
import torch
from transformers.models.llama.modeling_llama import LlamaForCausalLM, LlamaMLP

from .configuration import HomemadeConfig

open({marker!r}, "w").close()

class HomemadeMLP(LlamaMLP):
    def forward(self, hidden):
        return super().forward({twist})

class HomemadeModel(LlamaForCausalLM):
    config_class = HomemadeConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = HomemadeMLP(config)
"""
TOKENIZER = """
from transformers import PreTrainedTokenizerFast

open({marker!r}, "w").close()

class HomemadeTokenizer(PreTrainedTokenizerFast):
    pass
"""


@pytest.fixture
def marker(tmp_path):
    return tmp_path / "it ran"


@pytest.fixture
def homemade(llama, tmp_path, marker, monkeypatch):
    """Writes a model whose MLP is given `twist` in place of its input."""
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(twist="2 * hidden"):
        folder = shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        for name, code in ("configuration", CONFIG), ("modeling", MODEL), ("tokenization", TOKENIZER):
            (folder / f"{name}.py").write_text(code.format(marker=str(marker), twist=twist))
        with edit_json(folder / "config.json") as config, edit_json(folder / "tokenizer_config.json") as tokenizer:
            config["model_type"] = "homemade"
            config["auto_map"] = {
                "AutoConfig": "configuration.HomemadeConfig",
                "AutoModelForCausalLM": "modeling.HomemadeModel",
            }
            tokenizer["auto_map"] = {"AutoTokenizer": [None, "tokenization.HomemadeTokenizer"]}
            tokenizer["tokenizer_class"] = "HomemadeTokenizer"
        return folder

    yield write
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_untrusted_code_is_neither_run_nor_downloaded_and_the_refusal_names_the_flag(homemade, marker, hub, tmp_path):
    hub.publish(folder := homemade())
    for model in str(folder), REPOSITORY:
        with pytest.raises(ModelError, match=r"homemade.*--trust-remote-code"):
            Checkpoint(model)
    assert not marker.exists()
    assert not list((tmp_path / "home").rglob("*.py"))


def test_an_architecture_that_transformers_knows_runs_without_the_models_code(homemade, marker, llama):
    with edit_json((folder := homemade()) / "config.json") as config:
        config["model_type"] = "llama"
    with pytest.raises(ModelError, match=r"the tokenizer does not load.*--trust-remote-code"):
        Checkpoint(str(folder))
    shutil.copy(llama / "tokenizer_config.json", folder)
    stock = Checkpoint(str(folder))
    metadata = read_metadata(stock)
    load(stock, (0, 1), backend="reference")
    assert not marker.exists()
    assert read_metadata(Checkpoint(str(folder), trust_code=True)).fingerprint != metadata.fingerprint
    assert marker.exists()


def test_trusted_code_from_the_hub_is_split_and_matches_its_unsplit_self(homemade, marker, hub):
    hub.publish(folder := homemade())
    hub.api = "none"  # so its modules are found by their names alone
    checkpoint = Checkpoint(REPOSITORY, trust_code=True)
    assert marker.exists()
    assert type(checkpoint.tokenizer).__name__ == "HomemadeTokenizer"
    assert read_metadata(checkpoint).num_layers == 4
    sequences = random_sequences((20, 9))
    actual = run_sequences([load(checkpoint, layers) for layers in ((0, 2), (2, 4))], sequences)
    unsplit = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    with torch.no_grad():
        expected = [unsplit(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in sequences]
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("had_code", [False, True])
def test_a_coordinator_cannot_choose_the_code_by_naming_a_revision(homemade, marker, hub, llama, monkeypatch, had_code):
    monkeypatch.setattr("towline.worker.model_manager.measure", lambda *_: make_profile())
    own, other = hub.publish(homemade() if had_code else llama), hub.publish(homemade("-hidden"), "refs/pr/1")
    options = WorkerOptions(model=REPOSITORY, trust_remote_code=True, backend="reference")
    manager = ModelManager([options], create_platform(torch.device("cpu")), lambda event: None)
    marker.unlink(missing_ok=True)
    for revisions in {REPOSITORY: other}, {REPOSITORY: "refs/pr/1"}, {"unknown": other}:
        manager.adopt_revisions(revisions)
    assert manager[REPOSITORY].metadata.revision == own
    assert not marker.exists()


def test_trusted_code_that_mixes_sequences_fails_the_self_check(homemade):
    folder = homemade("hidden + 0.5 * torch.nn.functional.pad(hidden, (0, 0, 1, -1))")
    with pytest.raises(ModelError, match=r"homemade, is not supported.*packed and chunked"):
        load(Checkpoint(str(folder), trust_code=True), (1, 2))


def test_the_fingerprint_covers_trusted_code(homemade):
    metadata_by_model = [
        read_metadata(Checkpoint(str(homemade(twist)), trust_code=True)) for twist in ("hidden", "-hidden")
    ]
    assert metadata_by_model[0].fingerprint != metadata_by_model[1].fingerprint


def test_code_that_changes_after_the_fingerprint_was_taken_is_not_loaded(homemade):
    read_metadata(checkpoint := Checkpoint(str(homemade("hidden")), trust_code=True))
    homemade("-hidden")
    with pytest.raises(ModelError, match=r"modeling\.py of .* has changed since this worker started"):
        load(checkpoint, (1, 2))


def test_code_from_another_repository_is_in_the_fingerprint_and_checked_at_each_load(homemade, hub, folder, tmp_path):
    hub.publish(homemade("hidden"))
    borrower = shutil.copytree(folder, tmp_path / "borrower", ignore=shutil.ignore_patterns("*.py", "tokenizer_c*"))
    with edit_json(borrower / "config.json") as config:
        config["model_type"] = "llama"
        config["auto_map"] = {"AutoModelForCausalLM": f"{REPOSITORY}--modeling.HomemadeModel"}
    first = read_metadata(checkpoint := Checkpoint(str(borrower), trust_code=True))
    hub.publish(homemade("-hidden"))
    with pytest.raises(ModelError, match=r"modeling\.py of .* has changed since this worker started"):
        load(checkpoint, (1, 2))
    assert read_metadata(Checkpoint(str(borrower), trust_code=True)).fingerprint != first.fingerprint


def test_trusted_code_that_cannot_run_is_explained(homemade):
    folder = homemade()
    (folder / "configuration.py").write_text("import no_such_package")
    with pytest.raises(ModelError, match=r"its own code for config\.json failed.*no_such_package"):
        Checkpoint(str(folder), trust_code=True)
