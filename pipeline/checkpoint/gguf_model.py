"""A model as the headers of its GGUF files describe it."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from gguf import LlamaFileType
from transformers import PreTrainedTokenizerBase

from ..errors import ModelError, UnsupportedError
from .gguf import Metadata, Value, type_name
from .gguf_architectures import ARCHITECTURES, read_architecture
from .gguf_config import ModelKeys, build_config
from .gguf_tokenizer import Vocabulary
from .source import Header

_FILE_TYPES = {int(each): each.name.partition("_")[2] for each in LlamaFileType if "_" in each.name}


def refusal(name: str, reason: str) -> ModelError:
    return ModelError(f"Cannot serve {name}: {reason}. Choose another GGUF file, or a safetensors checkpoint.")


class GgufModel:
    def __init__(self, name: str, headers: Mapping[str, Header]) -> None:
        """`headers` has each part's, in order, by its file's name."""
        self.headers = headers
        self.tensor_files = {tensor: file for file, header in headers.items() for tensor in header.tensors}
        self.tensors = {tensor: headers[file].tensors[tensor] for tensor, file in self.tensor_files.items()}
        # The first part has the keys, but the rope tensors may lie in any.
        self._values: dict[str, Value] = {}
        for header in reversed(list(headers.values())):
            self._values |= header.metadata
        self._name = name
        with self._explaining():
            self._check_parts(name)
            self.architecture_name = read_architecture(self._values)
            self.architecture = ARCHITECTURES[self.architecture_name]
            keys = ModelKeys(self._values, self.tensors, self.architecture_name)
            self.config = build_config(keys, self.architecture.settings)
            self.num_blocks = keys.count("block_count")  # run or not
            vocabulary = Vocabulary(self._values)
            if len(vocabulary) > self.config.vocab_size:
                raise ValueError(f"it has {len(vocabulary):,} tokens, and embeds only {self.config.vocab_size:,}")
            self.end_ids = vocabulary.end_ids
            self.file_type = self._file_type()
        self.config.dtype = self._compute_dtype()

    def read_tokenizer(self) -> PreTrainedTokenizerBase:
        with self._explaining():
            return Vocabulary(self._values).tokenizer()

    def value(self, key: str) -> Value | None:
        return self._values.get(key)

    def digest(self, prefix: str) -> str:
        """Of the keys that start so."""
        digest = hashlib.sha256()
        for key in sorted(key for key in self._values if key.startswith(prefix)):
            digest.update(repr((key, self._values[key])).encode())
        return digest.hexdigest()[:32]

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise refusal(self._name, str(error)) from error
        except ValueError as error:
            remedy = "Download it again, or choose another file."
            raise ModelError(f"Cannot read {self._name}: {error}. {remedy}") from error

    def _check_parts(self, name: str) -> None:
        count = len(self.headers)
        for index, (file, header) in enumerate(self.headers.items()):
            keys = Metadata(header.metadata, "split.")
            stated = keys.count("no", 0), keys.count("count", 0) or 1
            if stated != (index, count):
                raise ModelError(
                    f"Cannot read {name}: {file} is part {stated[0] + 1} of {stated[1]}. Put all the parts in one "
                    f"folder, under their published names, such as model-00001-of-{stated[1]:05}.gguf."
                )
        num_stored = sum(len(header.tensors) for header in self.headers.values())
        if not num_stored == len(self.tensors) == Metadata(self._values).count("split.tensors.count", num_stored):
            raise ValueError("its parts have tensors twice or lack some, so they are not of one model")

    def _commonest_type(self) -> str:
        sizes = Counter[str]()
        for stored in self.tensors.values():
            sizes[type_name(stored)] += stored.nbytes
        return sizes.most_common(1)[0][0]

    def _file_type(self) -> str:
        stated = self._values.get("general.file_type")
        return (_FILE_TYPES.get(stated) if isinstance(stated, int) else None) or self._commonest_type()

    def _compute_dtype(self) -> torch.dtype:
        """For a GPU. A file does not say what the model was trained in, and Gemma's activations overflow float16."""
        half = torch.bfloat16 if self.architecture_name.startswith("gemma") else torch.float16
        return {"F32": torch.float32, "F16": half}.get(self._commonest_type(), torch.bfloat16)
