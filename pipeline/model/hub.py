"""One revision of a model on the Hugging Face Hub, fetched a file at a time into the Hub's cache."""

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from .errors import ModelError, summary

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "chat_template.jinja",
)
_SMALL_FILES = ["config.json", "generation_config.json", "model.safetensors.index.json", *TOKENIZER_FILES]


class Snapshot:
    """Pinned to one commit, so that a push during start-up cannot mix two revisions."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository = repository
        self.folder = _fetch_small_files(repository, revision)
        self.commit = self.folder.name

    def has(self, file: str) -> bool:
        if (self.folder / file).is_file():
            return True
        try:
            return huggingface_hub.file_exists(self._repository, file, revision=self.commit)
        except Exception as error:
            raise self._unavailable(file, error) from error

    def fetch(self, file: str) -> None:
        try:
            huggingface_hub.hf_hub_download(self._repository, file, revision=self.commit)
        except Exception as error:
            raise self._unavailable(file, error) from error

    def _unavailable(self, file: str, error: Exception) -> ModelError:
        return ModelError(
            f"{file} of {self._repository} is not in the cache and could not be downloaded ({summary(error)}). "
            "Check the connection to the Hub, HF_TOKEN and the free disk space."
        )


class _NoBar(tqdm):
    """The Hub's client would draw progress bars at every start, even with nothing to fetch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]


def _fetch_small_files(repository: str, revision: str | None) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=_SMALL_FILES, tqdm_class=_NoBar
            )
        )
    except HFValidationError as error:
        raise ModelError(f"{repository!r} is neither a folder nor a Hugging Face id. Check the path.") from error
    # The Hub's client lets its HTTP library's errors through, and that library differs between releases.
    except Exception as error:
        cached = huggingface_hub.try_to_load_from_cache(repository, "config.json", revision=revision)
        if isinstance(cached, str):
            return Path(cached).parent
        if isinstance(error, GatedRepoError):
            message = f"{repository} is gated. Accept its terms on the Hugging Face Hub, then set HF_TOKEN."
        elif isinstance(error, RepositoryNotFoundError):
            message = (
                f"{repository} is not a folder, and the Hugging Face Hub has no such model. "
                "Check the name, or set HF_TOKEN if the model is private."
            )
        else:
            message = (
                f"{repository} is not a folder, is not in the cache, and could not be downloaded ({summary(error)}). "
                "Check the name and the connection to the Hub."
            )
        raise ModelError(message) from error
