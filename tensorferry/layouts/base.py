"""The base: the config and tokenizer files that make tensors a Hugging Face model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import msgspec

from tensorferry import documents
from tensorferry.dtypes import FLOATING, NAMES
from tensorferry.errors import CorruptCheckpointError, RequestError
from tensorferry.layouts.config import ModelConfig
from tensorferry.readers.formats import cached_snapshot
from tensorferry.readers.side_files import HUGGINGFACE_PATTERNS, huggingface_files, is_huggingface_file
from tensorferry.storage import hub
from tensorferry.storage.paths import read_metadata
from tensorferry.tensor import Tensor

CONFIG = "config.json"

_REMEMBERED = "base/"
_RECORD = "origin.json"
_CONFIG_DTYPES = {"float16", "bfloat16", "float32", "float64"}  # the ones that transformers can build a model in


class _Record(msgspec.Struct):
    origin: str
    rope_order: Literal["interleaved", "split"] | None


@dataclass(frozen=True)
class Base:
    files: Mapping[str, bytes]
    origin: str
    rope_order: str | None = None

    @classmethod
    def at(cls, uri: str) -> Self:
        """From a Hugging Face folder, its config file, or the Hub."""
        path, origin = hub.fetch(uri, HUGGINGFACE_PATTERNS)
        if path.is_file():
            beside = huggingface_files(path.parent) if path.name == CONFIG else {}
            return cls({**beside, CONFIG: read_metadata(path)}, origin)
        path = (path.is_dir() and cached_snapshot(path)) or path
        if not (path / CONFIG).is_file():
            hint = "" if path.exists() else " For a model on the Hub, write hf://org/model."
            raise RequestError(f"The base {path} has no {CONFIG}.{hint}")
        return cls(dict(huggingface_files(path)), origin)

    @classmethod
    def of(cls, side_files: Mapping[str, bytes], origin: str) -> Self | None:
        """A Hugging Face folder's own, or the one that an imported checkpoint remembers."""
        if CONFIG in side_files:
            return cls({name: side_files[name] for name in side_files if is_huggingface_file(name)}, origin)
        if _REMEMBERED + _RECORD not in side_files:
            return None
        files = {
            name.removeprefix(_REMEMBERED): side_files[name] for name in side_files if name.startswith(_REMEMBERED)
        }
        record = documents.decode(files.pop(_RECORD), _Record, _RECORD)
        if CONFIG not in files:
            raise CorruptCheckpointError(f"{origin} remembers a base, but not its {CONFIG}.")
        return cls(files, record.origin, record.rope_order)

    @cached_property
    def config(self) -> ModelConfig:
        where = f"The {CONFIG} of {self.origin}"
        return ModelConfig(
            documents.decode_edited(self.files[CONFIG], dict[str, Any], where, RequestError), self.rope_order
        )

    def remembered(self) -> dict[str, bytes]:
        """The side files by which a checkpoint in another layout remembers this base."""
        record = documents.pretty({"origin": self.origin, "rope_order": self.rope_order})
        return {_REMEMBERED + name: data for name, data in {**self.files, _RECORD: record}.items()}

    def text_only(self) -> Self:
        """A multimodal model's base, reduced to its language model."""
        whole = self.config.document
        shared = {
            key: whole[key] for key in whole if key.endswith(("os_token_id", "pad_token_id", "dtype", "_version"))
        }
        text = {
            **whole["text_config"],
            **shared,
            "model_type": self.config.family,
            "architectures": ["Gemma3ForCausalLM"],
        }
        kept = {name: data for name, data in self.files.items() if "processor" not in name}
        return replace(self, files=kept | {CONFIG: documents.pretty(text)})

    def beside(self, tensors: Iterable[Tensor]) -> dict[str, bytes]:
        """The files for a folder of these tensors: unchanged, but for the config's dtype."""
        sizes: Counter[str] = Counter()
        for tensor in tensors:
            sizes[NAMES[tensor.dtype]] += tensor.nbytes * (tensor.dtype in FLOATING)
        dtype = max(sizes, key=sizes.__getitem__, default=None)
        document = self.config.document
        updated = _with_dtype(document, dtype) if dtype in _CONFIG_DTYPES and not self.config.is_quantised else document
        config = documents.as_utf8(self.files[CONFIG]) if updated == document else documents.pretty(updated)
        return {**self.files, CONFIG: config}


def _with_dtype(document: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    updated = dict(document)
    for key, value in document.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            updated[key] = dtype
        elif key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            updated[key] = _with_dtype(value, dtype)
    return updated
