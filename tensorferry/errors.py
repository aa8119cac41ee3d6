"""Every error that Tensorferry raises."""

import difflib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice


class TensorferryError(Exception):
    """Base of every error that Tensorferry raises."""

    retryable = False
    """Whether the same request may succeed later with nothing changed by the user."""


class RequestError(TensorferryError):
    """An argument does not suit the checkpoint, or cannot be acted on."""


class UsageError(RequestError):
    """An argument is malformed, whatever the checkpoint holds."""


class SourceNotFoundError(TensorferryError):
    """No finished checkpoint is at the path."""

    retryable = True


class CorruptCheckpointError(TensorferryError):
    """A checkpoint is damaged, or is in a form that cannot be read."""


class MappingError(TensorferryError):
    """Tensors do not fit what was asked of them: a table, a config, a dtype or a target tree."""


class DestinationError(TensorferryError):
    """The destination holds something that may not be replaced."""


class VerificationError(TensorferryError):
    """A checkpoint can be read, but did not pass a check."""


class StaleCheckpointError(TensorferryError):
    """The newest step is older than was allowed."""


class StorageError(TensorferryError):
    """The file system or a remote service failed."""

    retryable = True


class StageError(TensorferryError):
    """A stage's process died, or the user's function raised."""

    retryable = True


@contextmanager
def storage_errors() -> Iterator[None]:
    """Report the operating system's errors as ours."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"{error.strerror}: {error.filename}" if error.filename else str(error)) from error


def listing(names: Collection[object], limit: int = 8) -> str:
    """Name the first few of many things."""
    shown = ", ".join(repr(name) for name in islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence that offers the closest known name, or lists some."""
    close = difflib.get_close_matches(name, list(islice(known, 2000)), n=1)
    return f"Did you mean {close[0]!r}?" if close else f"There are: {listing(known)}."
