"""The operator that converts a checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.sdk import BaseHook, Context

from tensorferry.errors import RequestError
from tensorferry.operators.base import StageOperator
from tensorferry.stages.requests import ConvertRequest


class ConvertCheckpointOperator(StageOperator):
    """Run `tensorferry.convert` on a pool. The parameters are that function's: see docs/conversion.md.

    :param source: A path, ``hf://org/model@revision``, or an upstream operator's result. So are `base` and `lora`.
    :param huggingface_conn_id: A connection whose password is a Hugging Face token. Default: ``HF_TOKEN``.
    :param workers: How many of the pool's hosts share the work. They must all see the source and the destination.
    """

    request_type = ConvertRequest
    template_fields: Sequence[str] = (
        *StageOperator.template_fields,
        *("source", "to", "base", "step", "item", "select", "rename", "dtype", "mapping", "vocab_size", "rope_order"),
        *("lora", "lora_alpha", "memory", "max_file_size", "scratch", "huggingface_conn_id", "workers"),
    )

    def __init__(
        self,
        *,
        source: Any,
        to: str | None = None,
        base: Any = None,
        step: int | str | None = None,
        item: str | None = None,
        select: str | Sequence[str] | None = None,
        rename: Mapping[str, str] | None = None,
        dtype: str | None = None,
        mapping: str | Mapping[str, Any] | None = None,
        vocab_size: int | str | None = None,
        rope_order: str | None = None,
        lora: Any = None,
        lora_alpha: float | str | None = None,
        memory: int | str | None = None,
        max_file_size: int | str | None = None,
        scratch: str | None = None,
        huggingface_conn_id: str | None = None,
        workers: int | str = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.to = to
        self.base = base
        self.step = step
        self.item = item
        self.select = select
        self.rename = rename
        self.dtype = dtype
        self.mapping = mapping
        self.vocab_size = vocab_size
        self.rope_order = rope_order
        self.lora = lora
        self.lora_alpha = lora_alpha
        self.memory = memory
        self.max_file_size = max_file_size
        self.scratch = scratch
        self.huggingface_conn_id = huggingface_conn_id
        self.workers = workers

    def _request(self, context: Context) -> Any:
        from tensorferry.stages.convert import check_values

        check_values(request := super()._request(context))
        return request

    def _workers(self) -> int:
        if (workers := self._given("workers")) is None:
            return 1
        if not str(workers).strip().isdecimal():
            raise RequestError(f"workers must be a whole number from 1 up, not {workers!r}.")
        return int(workers)

    def _environment(self) -> dict[str, str]:
        if not (conn_id := self._given("huggingface_conn_id")):
            return super()._environment()
        if not (token := BaseHook.get_connection(conn_id).password):
            raise RequestError(f"The connection {conn_id!r} must have the token as its password.")
        return super()._environment() | {"HF_TOKEN": token}
