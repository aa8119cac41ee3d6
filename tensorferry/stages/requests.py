"""The JSON requests that the Python API, the CLI and the operators all build. This module imports no engine code."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from tensorferry.documents import require_plain
from tensorferry.errors import UsageError

_PATHS = ("source", "other", "destination", "scratch")  # a file's name need not be UTF-8


class _Stage(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="stage"):
    step: int | None = None


class _Request(_Stage, frozen=True, kw_only=True):
    destination: str
    overwrite: bool = False


class SaveRequest(_Request, frozen=True, kw_only=True, tag="save"):
    function: str
    arguments: dict[str, Any] = {}
    item: str = "default"
    metadata: dict[str, Any] = {}
    task: str | None = None
    """Identifies the caller across its tries. A commit by an earlier `attempt` of the same task is not made again."""
    attempt: int = 1
    retry_limit: int = 0
    """Rises when a person asks for the task again. With `overwrite`, the function is then called again."""


class _FromSource(_Request, frozen=True, kw_only=True):
    """`step` and `item` choose in the source."""

    source: str
    item: str | None = None
    select: str | list[str] = []
    dtype: str | None = None
    memory: int | str | None = None
    scratch: str | None = None

    @property
    def patterns(self) -> list[str]:
        return patterns_of(self.select)


class ConvertRequest(_FromSource, frozen=True, kw_only=True, tag="convert"):
    to: str | None = None
    base: str | None = None
    mapping: str | dict[str, Any] | None = None
    rename: dict[str, str] = {}
    vocab_size: int | None = None
    rope_order: str | None = None
    lora: str | None = None
    lora_alpha: float | None = None
    max_file_size: int | str | None = None
    dry_run: bool = False


class ExportRequest(_FromSource, frozen=True, kw_only=True, tag="export"):
    """The fields up to `examples` are the default signature. Each of `signatures` has those fields too."""

    function: str = ""
    inputs: list[Any] | str | dict[str, Any] | None = None
    arguments: dict[str, Any] = {}
    preprocessors: Any = None
    postprocessors: Any = None
    constraints: str | list[str] = []
    examples: Any = None
    signatures: str | dict[str, Any] = {}
    format: str = "stablehlo"
    platforms: str | list[str] = []
    mesh: str | dict[str, int] = {}
    shardings: dict[str, str | list[str | list[str] | None]] = {}
    version: int | None = None
    validate: bool = True
    atol: float | None = None


class _Check(_Stage, frozen=True, kw_only=True):
    """A stage that only reads. `step` and `item` choose in the source."""

    source: str
    item: str | None = None
    select: str | list[str] = []
    memory: int | str | None = None


class VerifyRequest(_Check, frozen=True, kw_only=True, tag="verify"):
    allow_non_finite: bool = False


class DiffRequest(_Check, frozen=True, kw_only=True, tag="diff"):
    """`source` is side A, and `other` is side B."""

    other: str
    step_b: int | None = None
    item_b: str | None = None
    atol: float | None = None
    scratch: str | None = None


class GateRequest(_Check, frozen=True, kw_only=True, tag="gate"):
    allow_non_finite: bool = False
    reference: str | None = None
    atol: float | None = None
    scratch: str | None = None


class CheckRequest(GateRequest, frozen=True, kw_only=True, tag="check"):
    function: str
    arguments: dict[str, Any] = {}


class PinRequest(_Stage, frozen=True, kw_only=True, tag="pin"):
    source: str
    destination: str | None = None
    """The root whose pointer says what has been published."""
    max_age: float | str | None = None


class CopyRequest(_Request, frozen=True, kw_only=True, tag="copy"):
    source: str


class UnpinRequest(_Stage, frozen=True, kw_only=True, tag="unpin"):
    source: str


class PointerRequest(_Stage, frozen=True, kw_only=True, tag="pointer"):
    source: str
    destination: str
    origin: dict[str, Any] | None = None
    export: str | None = None
    rollback: bool = False


class PruneRequest(_Stage, frozen=True, kw_only=True, tag="prune"):
    root: str
    keep_last: Annotated[int, msgspec.Meta(ge=0)]
    keep_every: Annotated[int, msgspec.Meta(ge=1)] | None = None
    pointer: str | None = None
    dry_run: bool = False


Request: TypeAlias = SaveRequest | ConvertRequest | ExportRequest | VerifyRequest | DiffRequest

R = TypeVar("R", bound=msgspec.Struct)


def patterns_of(select: str | Iterable[str] | None) -> list[str]:
    if not isinstance(select, Iterable | None):
        raise UsageError(f"select takes names or globs, not {select!r}.")
    return [select] if isinstance(select, str) else list(select or ())


def build(kind: type[R], **fields: Any) -> R:
    """Check `fields` and make a request of them. None means the default, and "5" from a template means 5."""
    given = {name: value for name, value in fields.items() if value is not None}
    try:
        given = msgspec.to_builtins(given, enc_hook=plain)
        require_plain({name: value for name, value in given.items() if name not in _PATHS})
        return msgspec.convert(given, kind, strict=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"Bad {kind.__struct_config__.tag} request: {error}.") from None


def plain(value: Any) -> Any:
    if hasattr(value, "__fspath__"):
        return value.__fspath__()
    if isinstance(value, type) or (hasattr(value, "itemsize") and hasattr(value, "name")):  # jnp.bfloat16, or a dtype
        return getattr(value, "name", None) or value.__name__
    if hasattr(value, "item"):  # a NumPy or JAX scalar
        return value.item()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__qualname__} is not JSON")
