"""Convert a checkpoint to another layout, dtype or format, in bounded memory and with neither JAX nor Orbax."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorferry.checkpoint import Checkpoint
from tensorferry.dtypes import DType, parse_floating_dtype
from tensorferry.errors import RequestError, UsageError, storage_errors
from tensorferry.hosts import Hosts
from tensorferry.layouts import families, keep, translate
from tensorferry.layouts.base import Base
from tensorferry.layouts.lora import PEFT_CONFIG, PEFT_WEIGHTS
from tensorferry.layouts.translation import TARGETS, Options
from tensorferry.machine import gc_paused, memory_budget
from tensorferry.readers import open_checkpoint
from tensorferry.readers.side_files import HUGGINGFACE_PATTERNS
from tensorferry.report import record
from tensorferry.serializer.grouping import ONE_FILE_BYTES
from tensorferry.stages import carrying, requests
from tensorferry.stages.requests import ConvertRequest
from tensorferry.stages.transfer import transfer
from tensorferry.storage import hub
from tensorferry.storage.paths import source_path
from tensorferry.team.protocol import Team
from tensorferry.types import PathLike, Progress, Result
from tensorferry.units import parse_size

_HUB_PATTERNS = (*HUGGINGFACE_PATTERNS, "model*.safetensors*", PEFT_WEIGHTS)
_TARGET_ALIASES = {"hf": "huggingface", "hugging-face": "huggingface", "maxtext-scanned": "maxtext"}
_ARRIVAL_S = 7 * 24 * 3600.0  # a host may wait for its machine, and the pool notices any that dies
_ROPE_ORDERS = ("interleaved", "split")


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    to: str | None = None,
    base: PathLike | None = None,
    step: int | None = None,
    item: str | None = None,
    select: str | Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    dtype: Any = None,
    mapping: PathLike | Mapping[str, Any] | None = None,
    vocab_size: int | None = None,
    rope_order: str | None = None,
    lora: PathLike | None = None,
    lora_alpha: float | None = None,
    memory: int | str | None = None,
    max_file_size: int | str | None = None,
    scratch: PathLike | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Result:
    """Write `source` at `destination` in the layout `to`, or with its own tree. See docs/conversion.md.

    The result's `uri` is the path to load, and its `left_out` and `notes` say what did not arrive unchanged.
    """
    fields = dict(locals())
    del fields["progress"]
    return run(requests.build(ConvertRequest, **fields), progress)


def run(request: ConvertRequest, progress: Progress | None = None, *, hosts: Hosts | None = None) -> Result:
    """With `hosts`, each of them makes this call and writes its share, and all return the same result."""
    if hosts is None or hosts.count == 1 or request.dry_run:
        return _run(request, None, progress)
    from tensorferry.team.http_board import team_of  # its server takes a while to import

    with team_of(hosts, _ARRIVAL_S) as team:
        return _run(request, team, progress)


def _run(request: ConvertRequest, team: Team | None, progress: Progress | None) -> Result:
    record.phase("Read metadata and plan")
    to, rope_order, dtype, max_file_bytes = _parse(request)
    with storage_errors(), gc_paused():
        table = None if request.mapping is None else families.read_table(request.mapping)
        whole, origin = _open_as_leader_does(request, team)
        source = whole.select(request.patterns).rename(request.rename)
        adapter, adapter_origin = (None, None) if request.lora is None else _open_adapter(request, whole, origin)
        own_base = Base.of(source.side_files, origin)
        base = own_base if request.base is None else Base.at(request.base)
        if base is not None:
            base = replace(base, rope_order=_rope_order(rope_order, own_base))
            if dtype is not None:
                base.config.require_unquantised("casting it")

        family = own_base.config.family if own_base and request.base else None
        options = Options(to, dtype, base, family, table, request.vocab_size, adapter, request.lora_alpha)
        if to is None and table is None:
            # Flax's names are not those that transformers looks for in safetensors files.
            is_whole = source.leaves.keys() == whole.leaves.keys() and whole.format != "flax"
            translation = keep.keep_tree(source, options, is_whole=is_whole)
        else:
            translation = translate.translate(source, options)
        translation, carried = carrying.carry(whole, translation, memory_budget(request.memory))
        if translation.plain_file == PEFT_WEIGHTS:
            max_file_bytes = ONE_FILE_BYTES  # PEFT reads a single file

        recipe: list[Any] = [to, str(dtype), table, request.patterns, request.rename, request.vocab_size]
        recipe += [request.lora_alpha, base and [base.config.document, base.rope_order]]
        recipe += [(each.metadata, each.side_files.get(PEFT_CONFIG)) for each in (whole, adapter) if each]
        provenance: dict[str, Any] = {"source": origin, "base": base and base.origin, "lora": adapter_origin}
        provenance |= {carrying.CARRIED: carried} if carried else {}
        base_is_local = request.base and base and not base.origin.startswith("hf://")
        return transfer(
            request,
            [whole, adapter] if adapter else [whole],
            translation,
            recipe=recipe,
            provenance=provenance,
            max_file_bytes=max_file_bytes,
            base_path=source_path(base.origin) if base and base_is_local else None,
            dry_run=request.dry_run,
            team=team,
            progress=progress,
        )


def _open_as_leader_does(request: ConvertRequest, team: Team | None) -> tuple[Checkpoint, str]:
    """The latest step may be another by the time that the last host starts."""
    step = team.broadcast() if team and not team.is_leader else request.step
    checkpoint, origin = _open(request.source, step, request.item)
    if team and team.is_leader:
        team.broadcast(checkpoint.step)
    return checkpoint, origin


def _open(uri: str, step: int | None, item: str | None) -> tuple[Checkpoint, str]:
    """The checkpoint, and the name to record for it."""
    path, origin = hub.fetch(uri, _HUB_PATTERNS)
    checkpoint = open_checkpoint(path, step=step, item=item)
    if origin.startswith("hf://"):
        return replace(checkpoint, stamp=origin), origin
    return checkpoint, checkpoint.uri


def check_values(request: ConvertRequest) -> None:
    """Refuse what is wrong whatever the files hold. It reads nothing, so it can run before a pool is asked."""
    _parse(request)
    memory_budget(request.memory)
    source_path(request.destination)
    for uri in (request.source, request.base, request.lora):
        if uri is not None and not hub.parse(uri):
            source_path(uri)


def _parse(request: ConvertRequest) -> tuple[str | None, str | None, DType | None, int | None]:
    to = _choice("to", request.to, TARGETS, _TARGET_ALIASES)
    rope_order = _choice("rope_order", request.rope_order, _ROPE_ORDERS, {})
    dtype = None if request.dtype is None else parse_floating_dtype(request.dtype)
    max_file_bytes = None if request.max_file_size is None else parse_size(request.max_file_size, "max_file_size")
    _require_coherent(request, to)
    return to, rope_order, dtype, max_file_bytes


def _open_adapter(request: ConvertRequest, source: Checkpoint, origin: str) -> tuple[Checkpoint, str]:
    """An adapter that was saved among the source's weights is read from the same step."""
    assert request.lora is not None
    is_source = os.path.normpath(request.lora) == os.path.normpath(request.source)
    return (source, origin) if is_source else _open(request.lora, None, None)


def _rope_order(asked: str | None, own_base: Base | None) -> str | None:
    """A checkpoint that we imported records the order that its lanes are in, whatever a later config says."""
    recorded = own_base.rope_order if own_base else None
    if asked and recorded and asked != recorded:
        raise RequestError(f"The source was imported with {recorded} RoPE lanes, so rope_order cannot be {asked}.")
    return asked or recorded


def _choice(what: str, text: str | None, choices: Sequence[str], aliases: Mapping[str, str]) -> str | None:
    if text is None:
        return None
    name = re.sub(r"[\s_]", "-", text.strip().lower())
    if (name := aliases.get(name, name)) not in choices:
        raise UsageError(f"{what} must be one of {', '.join(choices)}, not {text!r}.")
    return name


def _require_coherent(request: ConvertRequest, to: str | None) -> None:
    """An option that would have no effect is refused, since the user expects one."""
    needs_target = {"lora": request.lora, "vocab_size": request.vocab_size, "rope_order": request.rope_order}
    if to is None and request.mapping is None and (given := [n for n, v in needs_target.items() if v is not None]):
        raise UsageError(f"{given[0]} applies only to a conversion between model layouts. Give one with --to.")
    if request.lora_alpha is not None and request.lora is None and to != "peft":
        raise UsageError("lora_alpha was given without lora.")
    if to == "peft" and request.max_file_size is not None:
        raise UsageError("max_file_size does not apply to a PEFT adapter, which is always one file.")
