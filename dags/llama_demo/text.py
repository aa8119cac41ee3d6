"""The demo's training text, and its tokens."""

from pathlib import Path

from tensorferry.storage.paths import source_path

TEXT = (
    "The ferry leaves the harbour every morning with a cargo of tensors. It crosses the strait in a few seconds, "
    "and the crew counts every byte twice before it ties up on the other side. Nothing is lost on the way, and "
    "nothing arrives that was not sent. In the evening the ferry returns, empty and quiet, to wait for the next "
    "checkpoint. The people of the island say that it has never once been late, whatever the weather, and that "
    "it needs no more room for a heavy load than for a light one. Nobody there remembers the old barge, which "
    "took all night, and which sometimes came in with the crates in the wrong order and no word of apology."
)


class Tokenizer:
    """The folder's own tokenizer, or bytes if it has none."""

    def __init__(self, folder: str | Path) -> None:
        self._inner = None
        if (path := source_path(folder) / "tokenizer.json").exists():
            import tokenizers

            self._inner = tokenizers.Tokenizer.from_buffer(path.read_bytes())

    @property
    def is_real(self) -> bool:
        return self._inner is not None

    def encode(self, text: str) -> list[int]:
        return self._inner.encode(text).ids if self._inner else list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return self._inner.decode(tokens)
