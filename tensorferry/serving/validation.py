"""Check a written export: run it in a fresh process, and compare with the functions themselves on the source's weights.

Unless the weights are small, the functions run first, and their weights are freed before the export
loads its own.
"""

import contextvars
import gc
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tensorferry.checkpoint import name_of
from tensorferry.errors import MappingError, RequestError
from tensorferry.loaders import direct
from tensorferry.machine import free_memory_bytes, memory_budget
from tensorferry.serving import comparison, examples, placement, replay, signature
from tensorferry.serving.chain import Chain, plain_containers, with_paths
from tensorferry.serving.description import Description
from tensorferry.serving.weights import Weights
from tensorferry.types import Result
from tensorferry.units import MiB

_SIDE_BY_SIDE_BYTES = 256 * MiB


@dataclass(frozen=True)
class Subject:
    """A signature, its programs, and how its format presents inputs and outputs."""

    chain: Chain
    programs: Sequence[jax.export.Exported]
    inputs: Callable[[Any], Any] = tuple
    outputs: Callable[[Any], Any] = plain_containers


class Validation:
    """Call it with the export's folder. `report` and `notes` then say what was found."""

    def __init__(self, subjects: Sequence[Subject], weights: Weights, description: Description, atol: float | None):
        self._weights, self._description, self._atol = weights, description, atol
        self._calls = [(subject, inputs) for subject in subjects for inputs in examples.of(subject.chain)]
        self._tolerances = {id(subject): comparison.relative_tolerance(subject.programs) for subject in subjects}
        # A TPU belongs to one process, and TensorFlow may lack the GPU that JAX has.
        here = jax.export.default_export_platform()
        on_gpu = here in ("cuda", "rocm") and here in description.platforms and description.format == "stablehlo"
        self._count = placement.device_count(weights.axes)
        self._platform = here if on_gpu and jax.local_device_count() >= self._count else "cpu"
        self._x64 = jax.dtypes.canonicalize_dtype(np.int64) == np.int64  # which may be set for this thread alone
        self.report: Result | None = None
        self.notes: list[str] = []

    def __call__(self, folder: object) -> None:
        gc.collect()  # TensorFlow's variables are held in cycles
        weight_bytes = sum(leaf.tensor.nbytes for leaf in self._weights.checkpoint.arrays().values())
        if weight_bytes <= min(_SIDE_BY_SIDE_BYTES, free_memory_bytes() // 16) and self._platform == "cpu":
            with ThreadPoolExecutor(1) as pool:
                running = pool.submit(contextvars.copy_context().run, self._replayed, folder)
                expected, replayed = self._expected(), running.result()
        else:
            expected = self._expected()
            gc.collect()
            replayed = self._replayed(folder)
        largest = 0.0
        for (subject, inputs), found, wanted in zip(self._calls, replayed, expected, strict=True):
            outputs = dict(with_paths(found))
            for path, array in with_paths(wanted):
                try:
                    if jax.tree.leaves(array):
                        gap = comparison.difference(outputs[path], array, self._tolerances[id(subject)], self._atol)
                        largest = max(largest, gap)
                except ValueError as error:
                    raise MappingError(
                        f"The export does not match its function: on {signature.describe(list(inputs))}, the output "
                        f"{name_of((subject.chain.definition.name, *path))} {error}.{self._mesh_hint()}"
                    ) from None
        self.report = {"max_difference": largest, "examples": len(self._calls), "platform": self._platform}
        if any(np.any(array != array) for array in jax.tree.leaves(expected)):
            self.notes.append("The function itself returns NaN on the examples, so they prove little. Give others.")
        if self._platform not in self._description.platforms:
            self.notes.append(f"The program for {self._description.platforms[0]} was checked on a CPU.")

    def _devices(self) -> list[Any]:
        with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            return jax.local_devices(backend=self._platform)
        return jax.local_devices()

    def _mesh_hint(self) -> str:
        hint = f" The function ran on one device: if it depends on the mesh, set JAX_NUM_CPU_DEVICES={self._count}."
        return hint if len(self._devices()) < self._count else ""

    def _expected(self) -> list[Any]:
        axes, devices = self._weights.axes, self._devices()
        mesh = placement.concrete(axes if len(devices) >= self._count else dict.fromkeys(axes, 1), devices)
        with placement.under(mesh if axes else None), jax.default_device(devices[0]):
            arrays = tuple(direct.load(self._weights.targets(mesh), memory_budget()))
            return [subject.outputs(self._run(subject.chain, arrays, inputs)) for subject, inputs in self._calls]

    def _run(self, chain: Chain, arrays: tuple[Any, ...], inputs: Any) -> Any:
        value = inputs
        for link in chain.segments:
            try:
                if link.is_tensorflow:
                    value = jax.tree.map(lambda tensor: tensor.numpy(), link.function((), *signature.arguments(value)))
                else:
                    arguments = jax.tree.map(signature.narrowed, signature.arguments(value))
                    value = replay.on_host(jax.jit(link.function)(arrays, *arguments))
            except Exception as error:
                raise RequestError(
                    f"{link.name} fails on an example of {signature.describe(list(inputs))}, so the export cannot be "
                    f"checked. Give `examples` that it accepts. {type(error).__name__}: {error}{self._mesh_hint()}"
                ) from error
        return value

    def _replayed(self, folder: object) -> list[Any]:
        description = self._description
        environment = {
            "JAX_PLATFORMS": self._platform,
            "JAX_NUM_CPU_DEVICES": str(self._count),
            "JAX_ENABLE_X64": str(int(self._x64)),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        advice = ""
        if self._platform == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        if self._platform not in description.platforms:
            flags = os.environ.get("TF_XLA_FLAGS", "")
            environment["TF_XLA_FLAGS"] = f"{flags} --tf_xla_call_module_disabled_checks=platform".strip()
            advice = " If it uses a kernel that a CPU lacks, add cpu to the platforms, or turn validation off."
        calls = [(subject.chain.definition.name, subject.inputs(inputs)) for subject, inputs in self._calls]
        try:
            return replay.run(description.format, folder, calls, self._platform, environment)
        except RequestError as error:
            runtime = f" in TensorFlow {description.tensorflow_version}" if description.tensorflow_version else ""
            raise RequestError(
                f"The export of JAX {description.jax_version} does not run{runtime} in a fresh process.{advice} {error}"
            ) from None
