"""Opens a PEFT adapter from a folder or the Hub: its config at once, and its tensors on demand."""

from pathlib import Path

from ..errors import ModelError, UnsupportedError
from .adapter_config import NotMergeableError, parse_adapter_config
from .file_names import ADAPTER_CONFIG_FILE, ADAPTER_FILE, TEMPLATE_FILE
from .hub import HubSnapshot
from .range_cache import RemoteFile, json_digest
from .weight_file import WeightFile

PREFIX = "base_model.model."  # of every tensor's name
MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and serve the saved result without --adapter."


class Adapter:
    def __init__(self, name: str) -> None:
        """`name` is a folder, or ORG/REPO, which may end in @REVISION."""
        self.name = self.pinned = name  # the second opens the same files again
        self.folder = Path(name).expanduser()
        stored: Path | RemoteFile | None
        if self.folder.is_dir():
            stored = path if (path := self.folder / ADAPTER_FILE).is_file() else None
        elif self.folder.is_file() or "://" in name:
            raise self.refusal("it is neither a folder nor a Hugging Face id", "Give a folder with PEFT's two files.")
        else:
            repository, _, revision = name.partition("@")
            snapshot = HubSnapshot(repository, revision or None, with_code=False, is_adapter=True)
            self.folder, self.pinned = snapshot.folder, f"{repository}@{snapshot.commit}"
            stored = snapshot.remote_file(ADAPTER_FILE)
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
        return json_digest([self.config.effect, self.file.content])

    @property
    def chat_template(self) -> str | None:
        """One that a trainer saved beside it."""
        path = self.folder / TEMPLATE_FILE
        return path.read_text("utf-8", "replace") if path.is_file() else None

    def refusal(self, reason: str, remedy: str = MERGE_FIRST) -> ModelError:
        return ModelError(f"Cannot use the adapter {self.name}: {reason}. {remedy}")
