"""Opens a PEFT adapter from a folder or the Hub: its config and tokenizer at once, and its tensors on demand."""

import json
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from ...comm.paths import expand_home
from ..errors import ModelError, UnsupportedError, summary
from .adapter_config import NotMergeableError, parse_adapter_config
from .file_names import ADAPTER_CONFIG_FILE, ADAPTER_FILE, ADAPTER_TOKENIZER_FILES, TEMPLATE_FILE
from .hub import HubSnapshot
from .origin import Origin
from .range_cache import RemoteFile, json_digest
from .references import tokenizer_overrides
from .weight_file import WeightFile, changed_error, hash_small_file

PREFIX = "base_model.model."  # of every tensor's name
MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and serve the saved result without --adapter."


class Adapter:
    def __init__(self, name: str, origin: Origin = Origin.ANY) -> None:
        """`name` is a folder, or ORG/REPO, which may end in @REVISION."""
        self.name = self.pinned = name  # the second opens the same files again
        self.folder = expand_home(name) if origin is Origin.ANY else Path(name)
        stored: Path | RemoteFile | None
        if origin.may_be_local and self.folder.is_dir():
            stored = path if (path := self.folder / ADAPTER_FILE).is_file() else None
        elif origin is Origin.DISK or (origin.may_be_local and self.folder.is_file()) or "://" in name:
            raise self.refusal("it is neither a folder nor a Hugging Face id", "Give a folder with PEFT's two files.")
        else:
            repository, _, revision = name.partition("@")
            anonymous = origin is Origin.PUBLIC_HUB
            snapshot = HubSnapshot(repository, revision or None, with_code=False, is_adapter=True, anonymous=anonymous)
            self.folder, self.pinned = snapshot.folder, f"{repository}@{snapshot.commit}"
            stored = snapshot.remote_file(ADAPTER_FILE)
        self._tokenizer_files = self._hash_tokenizer_files()  # before any is parsed, so that no change goes unseen
        try:
            self.config = parse_adapter_config((self.folder / ADAPTER_CONFIG_FILE).read_bytes())
        except FileNotFoundError:
            raise self.refusal(f"it has no {ADAPTER_CONFIG_FILE}", "Give the folder that PEFT saved.") from None
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {ADAPTER_CONFIG_FILE} of {name} ({error}). Replace it.") from error
        except NotMergeableError as error:
            raise self.refusal(str(error), "Use a plain LoRA.") from error
        except UnsupportedError as error:
            raise self.refusal(str(error)) from error
        if stored is None:
            raise self.refusal(
                f"it has no {ADAPTER_FILE}, and a pickled adapter_model.bin is never read, since it can run code",
                "If you trust it, load it with PEFT and save it again with save_pretrained.",
            )
        self.file = WeightFile(f"{ADAPTER_FILE} of {name}", stored)
        self.tensors = self.file.header.tensors
        if odd := next((key for key in self.tensors if not key.startswith(PREFIX)), None):
            raise self.refusal(f"its tensor {odd} does not start with {PREFIX}", "Save it with PEFT's save_pretrained.")

    @property
    def digest(self) -> str:
        """From now on it reads exactly these tensors, or raises."""
        self.file.hash()
        if self._hash_tokenizer_files() != self._tokenizer_files:
            raise changed_error(f"The tokenizer of {self.name}")
        return json_digest([self.config.effect, self.file.content, self._tokenizer_files])

    def read_tokenizer(self, base: PreTrainedTokenizerBase, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
        """The one that it was trained with, as far as that was saved. Training often sets a template and an EOS."""
        files, tokenizer = self._tokenizer_files, base
        try:
            path = self.folder / "tokenizer_config.json"
            settings = json.loads(path.read_bytes()) if path.name in files else {}
            if "tokenizer.json" in files and settings and not settings.get("auto_map"):  # none of its code is run
                overrides = tokenizer_overrides(self.name, self.folder, config)
                tokenizer = AutoTokenizer.from_pretrained(
                    self.folder, config=config, trust_remote_code=False, mistral_format=False, **overrides
                )
                template = tokenizer.chat_template
            else:
                path = self.folder / TEMPLATE_FILE
                template = path.read_text("utf-8-sig") if path.name in files else settings.get("chat_template")
                if isinstance(template, list):
                    template = {each["name"]: each["template"] for each in template}
                if eos := settings.get("eos_token"):
                    base.eos_token = eos = eos["content"] if isinstance(eos, dict) else eos
                    if eos not in base.get_vocab():
                        raise ValueError(f"its EOS, {eos!r:.40}, is not among the model's tokens")
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"Cannot read the tokenizer of {self.name} ({summary(error)}). "
                "Save it there again, or delete its files to use the model's."
            ) from error
        tokenizer.chat_template = template or base.chat_template
        return tokenizer

    def refusal(self, reason: str, remedy: str = MERGE_FIRST) -> ModelError:
        return ModelError(f"Cannot use the adapter {self.name}: {reason}. {remedy}")

    def _hash_tokenizer_files(self) -> dict[str, str | None]:
        paths = {file: self.folder / file for file in ADAPTER_TOKENIZER_FILES}
        return {file: hash_small_file(path) for file, path in paths.items() if path.is_file()}
