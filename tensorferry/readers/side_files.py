"""Files that travel with a checkpoint's tensors, read when they are asked for."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from tensorferry.documents import as_utf8
from tensorferry.errors import CorruptCheckpointError
from tensorferry.serializer.manifest import checksum
from tensorferry.storage.paths import AnyPath, inside, open_file, read_metadata, relative_name

CONFIG_PATTERNS = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "*processor_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model*",
    "spiece.model",
    "sentencepiece.*model",
    "*.tiktoken",
    "chat_template.j*",
    "additional_chat_templates/*.jinja",
)
HUGGINGFACE_PATTERNS = (
    *CONFIG_PATTERNS,
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
    "LICENSE*",
    "NOTICE*",
)
"""What travels with a Hugging Face model's weights. Code is copied and never run."""


class SideFiles(Mapping[str, bytes]):
    def __init__(self, folder: AnyPath, checksums: Mapping[str, int | None]) -> None:
        self._folder, self._checksums = folder, checksums

    def __getitem__(self, name: str) -> bytes:
        expected = self._checksums[name]
        path = inside(self._folder, name)
        if expected is None:  # the user's to edit
            return as_utf8(read_metadata(path)) if name.endswith(".json") else read_metadata(path)
        if checksum(data := open_file(path).read()) != expected:
            raise CorruptCheckpointError(f"{path} does not match its checksum: it is damaged or was edited.")
        return data

    def __contains__(self, name: object) -> bool:
        return name in self._checksums

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)


def huggingface_names(folder: AnyPath) -> list[str]:
    paths = {path for pattern in HUGGINGFACE_PATTERNS for path in folder.glob(pattern) if not path.is_dir()}
    return sorted(relative_name(path, folder) for path in paths if not path.name.startswith("."))


def huggingface_files(folder: AnyPath) -> SideFiles:
    return SideFiles(folder, dict.fromkeys(huggingface_names(folder)))


def is_huggingface_file(name: str) -> bool:
    return any(name.count("/") == each.count("/") and fnmatchcase(name, each) for each in HUGGINGFACE_PATTERNS)
