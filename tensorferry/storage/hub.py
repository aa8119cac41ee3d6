"""`hf://org/model@revision`, fetched into the Hugging Face cache."""

import re
from collections.abc import Sequence
from pathlib import Path

from tensorferry.errors import RequestError, SourceNotFoundError, StorageError
from tensorferry.storage.paths import AnyPath, source_path

_URI = re.compile(r"hf://(?P<repo>[\w.-]+(?:/[\w.-]+)?)/?(?:@(?P<revision>\S+?))?/?", re.IGNORECASE)


def parse(uri: str) -> re.Match[str] | None:
    """The `repo` and the `revision`, or None for what is not an `hf://` URI."""
    if not uri.strip().lower().startswith("hf://"):
        return None
    if not (match := _URI.fullmatch(uri.strip())):
        raise RequestError(f"{uri!r} is not of the form hf://org/model or hf://org/model@revision.")
    return match


def fetch(uri: str, patterns: Sequence[str]) -> tuple[AnyPath, str]:
    """A path for `uri`, and the name to record for it. A Hub model is recorded with its commit.

    Only top-level files that match `patterns` are downloaded. The token is the Hub client's usual one: `HF_TOKEN`.
    """
    if not (match := parse(uri)):
        path = source_path(uri)
        return path, str(path)

    from huggingface_hub import errors, snapshot_download

    nested = ["*/*.safetensors", "*/*.json", "*/*.model", "*/*.txt", "*/*.py"]
    try:
        folder = snapshot_download(
            match["repo"], revision=match["revision"], allow_patterns=list(patterns), ignore_patterns=nested
        )
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
        raise SourceNotFoundError(
            f"{uri} is not on the Hugging Face Hub, or this token may not read it ({type(error).__name__}). "
            "For a private or gated model, set HF_TOKEN."
        ) from None
    except Exception as error:  # the client raises its HTTP library's errors as they are
        raise StorageError(f"Cannot download {uri}: {error}") from None
    return Path(folder), f"hf://{match['repo']}@{Path(folder).name}"
