"""Feed changed files and requests to the public functions, in a process with a cap on its memory and time.

`python -m tests.campaigns.fuzzer FOLDER` takes good inputs from FOLDER/good. It prints each case as it starts, each
finding, and then how many calls ended in each way.
"""

import json
import os
import random
import resource
import shutil
import signal
import sys
import traceback
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import tensorferry
from tests.campaigns import SEEDS, mutations

MEMORY_BYTES, PROCESSOR_S = 1 << 30, 5
CASES_PER_SEED = 20

TABLE = {
    "extends": "llama",
    "sizes": {"width": "hidden_size"},
    "cycle": ["a"],
    "vocab_sizes": {"32": 40},
    "rules": [
        {"huggingface": "model.norm.weight", "name": "norm", "axes": "width", "offset": -1, "when": "not other"},
        {
            "huggingface": "model.layers.{layer}.mlp.up_proj.weight",
            "name": "up",
            "axes": "mlp (2 4) -> 4 2 mlp",
            "scale": {"size": "width", "power": 0.5, "rounded_to": "bf16"},
            "stack_axis": 1,
        },
    ],
}
_RECORD_FIELDS = ["block", "shard", "other_shards", "kind", "key_impl", "sharding", "file", "flags", "carried"]
_CONFIG_FIELDS = ["text_config", "head_dim", "rope_scaling", "quantization_config", "alpha_pattern", "use_rslora"]
_JSON = mutations.json_file

# The good input, the files in it to change, and how.
FILES = [
    ("version-1", "12/default/tensorferry.json", partial(_JSON, optional=_RECORD_FIELDS)),
    ("version-2", "tensorferry.json", partial(_JSON, optional=_RECORD_FIELDS)),
    ("composites", "tensorferry.json", partial(_JSON, optional=_RECORD_FIELDS)),
    ("version-1", "12/**/_*", _JSON),
    ("export-signatures", "export.json", partial(_JSON, optional=["mesh"])),
    ("export-signatures", "tensorferry.json", partial(_JSON, optional=_RECORD_FIELDS)),
    ("sharded", "*.safetensors", mutations.safetensors_file),
    ("sharded", "*.index.json", _JSON),
    ("orbax", "_*", _JSON),
    ("orbax", "array_metadatas/*", _JSON),
    ("orbax-zarr2", "_METADATA", _JSON),
    ("orbax-zarr2", "*/.zarray", _JSON),
    ("orbax-zarr3", "*/zarr.json", _JSON),
    ("orbax", "**/d/*", mutations.garbled),
    ("flax", "*.msgpack", mutations.msgpack_file),
    ("early-orbax", "checkpoint", mutations.msgpack_file),
    ("llama", "config.json", partial(_JSON, optional=_CONFIG_FIELDS)),
    ("llama", "table.json", _JSON),
    ("llama", "adapter/*.json", partial(_JSON, optional=_CONFIG_FIELDS)),
    ("llama", "adapter/*.safetensors", mutations.safetensors_file),
    ("maxtext", "0/items/base/*.json", _JSON),
]
_CHOICE = {"step": 12, "item": "default", "select": ["params/*"]}
_LAYOUT = {"to": "maxtext", "dtype": "bf16", "vocab_size": 40, "rope_order": "split", "mapping": TABLE}
_PROGRAM = {"inputs": ["f32[n, 2]"], "constraints": ["n >= 1"], "platforms": ["cpu"], "shardings": {"w": ["x", None]}}
# The function, its good input, and its good options.
REQUESTS = [
    ("inspect", "version-1", _CHOICE | {"sha256": True, "memory": "1GB"}),
    ("load", "version-1", _CHOICE | {"select": {"params/w": [[0, 1], None]}, "loader": "auto"}),
    ("verify", "version-1", _CHOICE | {"memory": "1GB", "allow_non_finite": False}),
    ("diff", "version-1", _CHOICE | {"atol": 0.5, "step_b": 12, "item_b": "default"}),
    ("save", "version-1", {"step": 3, "item": "a", "metadata": {"a": [1]}, "overwrite": True, "timeout": 5}),
    ("convert", "version-1", _CHOICE | {"rename": {"params": "p"}, "max_file_size": "1kB", "memory": 10**8}),
    ("convert", "llama", _LAYOUT | {"lora": "in/adapter", "lora_alpha": 2.0, "base": "in", "dry_run": False}),
    ("export", "export-plain", _PROGRAM | {"mesh": {"x": 1}, "atol": 0.1, "format": "stablehlo"}),
]
_PATH_OPTIONS = ("mapping", "lora", "base")


class OutOfBounds(BaseException):
    """No handler in the product may catch it."""


def product(tree, x):
    return x @ tree["w"]


def file_case(chance, name, pattern, change):
    path = chance.choice(sorted(Path("in").glob(pattern)))
    path.write_bytes((mutations.garbled if chance.random() < 0.1 else change)(path.read_bytes(), chance))
    for manifest in Path("in").rglob("tensorferry.json"):
        mutations.reseal(manifest.parent)
    convert = partial(tensorferry.convert, "in", "out", overwrite=True)
    if name == "llama":
        options = {"mapping": "in/table.json", "lora": "in/adapter"}
        return [partial(convert, to="maxtext", **options), partial(convert, to="tunix"), partial(convert, dtype="bf16")]
    if name == "maxtext":
        return [partial(convert, to="huggingface"), partial(convert, to="maxtext-unscanned")]
    calls = [partial(function, "in") for function in (tensorferry.inspect, tensorferry.load, tensorferry.verify)]
    if name == "orbax-zarr3" and is_large():
        return calls[:1]
    if name in ("version-2", "composites"):
        calls += [partial(tensorferry.load, "in", dense=True), partial(tensorferry.load, "in", select={"*": [[0]]})]
    return [*calls, convert] + [partial(tensorferry.load_exported, "in")] * name.startswith("export")


def is_large():
    """Where chunks of zeros are left out, any shape within the limits is a valid checkpoint, and takes its time."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return any(max([0, *json.loads(path.read_bytes())["shape"]]) > 1000 for path in Path("in").glob("*/zarr.json"))


def request_case(chance, verb, good):
    changed = mutations.mutated(good, chance, values=[*mutations.VALUES, float("nan"), float("inf"), 10**400, "\ud800"])
    options = {key: value for key, value in changed.items() if key in good} if isinstance(changed, dict) else {}
    for key in _PATH_OPTIONS:
        if isinstance(options.get(key), str):
            options[key] = f"./{options[key]}"  # it stays in this case's own folder
    if verb == "export":
        options |= {"function": product, "validate": False}
    paths = {"diff": ("in", "in"), "convert": ("in", "out"), "export": ("in", "out"), "save": ("out", {"a": 1})}
    return [partial(getattr(tensorferry, verb), *paths.get(verb, ("in",)), **options)]


def prepare(folder, chance):
    """Lay out one case, and return its name and its calls."""
    for name in ("in", "out"):
        shutil.rmtree(name, ignore_errors=True)
    case = chance.choice(FILES + REQUESTS)
    shutil.copytree(folder / "good" / case[0 if case in FILES else 1], "in")
    calls = file_case(chance, *case) if case in FILES else request_case(chance, case[0], case[2])
    return " ".join(case[:2]), calls


def out_of_time(*_):
    raise OutOfBounds(f"it took more than {PROCESSOR_S} s")


def keep_inside(event, arguments):
    """A name in a checkpoint that is followed blindly leads to this folder."""
    if event in ("open", "os.scandir") and "/case/outside" in os.path.normpath(str(arguments[0])):
        raise OutOfBounds(f"it opened {arguments[0]}")


def outcome(call):
    signal.setitimer(signal.ITIMER_PROF, PROCESSOR_S)
    try:
        call()
    except tensorferry.TensorferryError as error:
        return type(error).__name__
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "accepted"


def main(folder):
    os.chdir(folder / "case")
    tensorferry.load(folder / "good" / "composites")  # JAX starts, and reserves its address space
    size_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (size_bytes, size_bytes))
    resource.setrlimit(resource.RLIMIT_FSIZE, (64 << 20, 64 << 20))
    signal.signal(signal.SIGPROF, out_of_time)
    sys.addaudithook(keep_inside)
    ends = Counter()
    for seed, number in ((seed, number) for seed in SEEDS for number in range(CASES_PER_SEED)):
        name, calls = prepare(folder, random.Random(f"{seed}.{number}"))
        print(json.dumps({"case": f"Trial {seed}, case {number}: {name}"}), flush=True)
        for call in calls:
            try:
                ends[outcome(call)] += 1
            except (Exception, OutOfBounds) as error:
                frames = traceback.extract_tb(error.__traceback__)
                frame = ([each for each in frames if "/tensorferry/" in each.filename] or frames)[-1]
                where = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                print(json.dumps({"finding": where, "message": f"{call.func.__name__}: {str(error)[:200]}"}))
    print(json.dumps({"ends": ends}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
