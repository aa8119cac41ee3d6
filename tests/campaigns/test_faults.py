"""Whatever strikes a write to a local disk, every reader finds the old checkpoint or the new, and a rerun succeeds."""

import json
import random
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import orbax.checkpoint as ocp
import pytest
from transformers import AutoModelForCausalLM, LlamaConfig

import tensorferry
from tensorferry.stages.steps import list_steps
from tests.campaigns import SEEDS
from tests.support import ROOT, flatten, read_orbax, read_safetensors, snapshot, write_safetensors

OLD, NEW, RIVALS = 1, 2, (3, 4)  # each is a model with weights of its own


@dataclass(frozen=True, eq=False)
class Write:
    verb: str
    options: dict = field(default_factory=dict)
    inner: str = ""
    """Where the checkpoint is in the destination."""
    beside: dict | None = None
    """A save that is there beforehand, and must stay as it is."""


WRITES = {
    "save": Write("save"),
    "save a step": Write("save", {"step": 7}, "7/default", {"step": 6}),
    "save an item": Write("save", {"step": 7, "item": "params"}, "7/params", {"step": 7, "item": "other"}),
    "convert to huggingface": Write("convert", {"to": "huggingface", "max_file_size": 2000}),
    "convert to maxtext": Write("convert", {"to": "maxtext"}, "0/items"),
}
FAULTS = [*["kill"] * 4, "full disk", "file size limit", "I/O error", "short writes", "read-only", "race", "race"]
SOURCE_FAULTS = ["source vanishes", "source replaced", "inside the source"]


def fingerprint(tensors):
    return sorted((name, array.shape, np.asarray(array).tobytes()) for name, array in tensors.items())


class Bench:
    """Runs writers in the warm process, and judges what they leave."""

    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.prepared, self.calls, self.fingerprints = map(cache, (self._prepare, self._calls, self._fingerprints))
        sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 32, "num_attention_heads": 2}
        config = LlamaConfig(num_hidden_layers=1, bos_token_id=1, eos_token_id=2, **sizes)
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()}
        for model in (OLD, NEW, *RIVALS):
            tensors = {name: np.random.default_rng(model).random(shape, np.float32) for name, shape in shapes.items()}
            write_safetensors(self.source(model), tensors, config.to_dict())

    def source(self, model):
        return self.folder / f"model-{model}"

    def writer(self, write, model, destination, overwrite, source=None, **faults):
        options = write.options | {"overwrite": overwrite}
        where = {"source": source or self.source(model), "destination": destination}
        return {"verb": write.verb, "options": options, "faults": faults, **where}

    def run(self, *writers):
        print(json.dumps(writers, default=str), file=self.server.stdin, flush=True)
        outcomes = json.loads(self.server.stdout.readline())
        assert not [outcome["error"] for outcome in outcomes if outcome["end"] == "crashed"]
        return outcomes

    def fresh(self, write, replaces):
        """A destination as it is before the write."""
        shutil.rmtree(self.folder / "trial", ignore_errors=True)
        return shutil.copytree(self.prepared(write, replaces), self.folder / "trial") / "out"

    def _prepare(self, write, replaces):
        (folder := self.folder / f"before-{id(write)}-{replaces}").mkdir()
        for each in [Write("save", write.beside)] * bool(write.beside) + [write] * replaces:
            assert self.run(self.writer(each, OLD, folder / "out", False))[0]["end"] == "done"
        return folder

    def _calls(self, write, replaces, exchange):
        """How often an undisturbed write makes each call."""
        return self.run(self.writer(write, NEW, self.fresh(write, replaces), replaces, exchange=exchange))[0]["calls"]

    def _fingerprints(self, write):
        folders = {model: self.source(model) for model in (OLD, NEW, *RIVALS)}
        for model in folders if write.options.get("to") == "maxtext" else ():
            tensorferry.convert(folders[model], self.folder / f"maxtext-{model}", to="maxtext")
            folders[model] = self.folder / f"maxtext-{model}" / write.inner
        return {model: fingerprint(read_safetensors(folder)) for model, folder in folders.items()}

    def model_at(self, write, destination):
        """The one whole model that every reader finds, or None if there is nothing to find."""
        folder = destination / write.inner
        if write.inner and destination.exists():
            steps = {write.beside["step"]} if write.beside else set()
            steps |= {int(folder.parent.name)} if folder.parent.exists() else set()
            assert set(ocp.utils.checkpoint_steps(destination)) == steps
            assert [each.step for each in list_steps(destination) if each.is_finished] == sorted(steps)
        if not folder.exists():
            if write.inner and folder.parent.exists():
                step = int(folder.parent.name)
                with pytest.raises(tensorferry.TensorferryError):
                    tensorferry.load(destination, step=step, item=folder.name)
                with pytest.raises((KeyError, FileNotFoundError)):
                    wanted = ocp.args.Composite(**{folder.name: ocp.args.StandardRestore()})
                    ocp.CheckpointManager(destination).restore(step, args=wanted)
            return None
        assert tensorferry.verify(folder)["ok"]
        views = [flatten(tensorferry.load(folder)), read_safetensors(folder)]
        if write.options.get("to") == "huggingface":
            views.append(
                {name: t.numpy() for name, t in AutoModelForCausalLM.from_pretrained(folder).state_dict().items()}
            )
        else:
            views.append(read_orbax(folder))
        [model] = [model for model, whole in self.fingerprints(write).items() if whole == fingerprint(views[0])]
        assert all(fingerprint(view) == fingerprint(views[0]) for view in views)
        return model


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    command = [sys.executable, "-m", "tests.campaigns.writers"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as server:
        yield Bench(tmp_path_factory.mktemp("faults"), server)


def trial(bench, write, replaces, exchange, fault, moment, seed=0):
    """Strike one write, judge what is left, run it again and judge that. Returns how the struck write ended."""
    destination, chance = bench.fresh(write, replaces), random.Random(seed)
    beside = write.beside and destination / str(write.beside["step"]) / write.beside.get("item", "")
    before, old = beside and snapshot(beside), OLD if replaces else None
    faults = {"fault": fault, "moment": moment, "exchange": exchange, "seed": seed}
    models = [NEW, *RIVALS] if fault == "race" else [NEW]
    source = destination.with_name("source") if fault in SOURCE_FAULTS else None
    if source:
        shutil.copytree(bench.source(NEW), source)
        faults |= {"source": source, "other": bench.source(RIVALS[0])}
    if fault == "race":
        faults["locks"] = chance.random() < 0.5
    target = source / "out" if fault == "inside the source" else destination
    outcomes = bench.run(*[bench.writer(write, m, target, replaces, **faults | {"seed": seed + m}) for m in models])
    done = {model for model, outcome in zip(models, outcomes, strict=True) if outcome["end"] == "done"}

    found = bench.model_at(write, destination)
    if write.beside and write.beside["step"] != write.options["step"] and found is None and not replaces:
        assert not (destination / write.inner).parent.exists(), "a new step appears only with its item"
    if found is None and replaces and not exchange:  # between the two renames: the next write first puts it back
        assert not done
        [again] = bench.run(bench.writer(write, NEW, destination, False, exchange=False))
        assert "already exists" in again["error"]
        found = bench.model_at(write, destination)
    if fault == "source replaced":  # before any of it was read, the other model is simply the source
        assert found in ({NEW, RIVALS[0]} if done else {old})
    elif fault == "race" and faults["locks"]:
        assert found in done and (replaces or len(done) == 1)
    elif fault == "race":  # a writer may be overtaken after it has published
        assert found in (models if done else [old, *models]) and (replaces or done <= {found})
    else:
        assert found in (done or {old, NEW})
    if fault == "short writes":
        assert done
    if fault == "inside the source":
        assert "overlaps" in outcomes[0]["error"] and snapshot(source) == snapshot(bench.source(NEW))
    if fault == "read-only" and not moment:
        assert "Read-only" in outcomes[0]["error"] and found == old

    # A save never takes what is there for its own, so it needs overwrite once its first try has been published.
    overwrite = replaces or found not in (None, NEW) or (found == NEW and write.verb == "save")
    if source:
        shutil.copytree(bench.source(NEW), source, dirs_exist_ok=True)
    [again] = bench.run(bench.writer(write, NEW, destination, overwrite, source, exchange=exchange))
    assert again["end"] == "done", again
    assert bench.model_at(write, destination) == NEW
    assert not list(destination.parent.rglob(".*")), "the rerun clears what was left"
    assert not beside or snapshot(beside) == before
    return "done" if done else outcomes[0]["end"]


@pytest.mark.parametrize(("replaces", "exchange"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("name", WRITES)
def test_a_kill_before_each_rename(bench, name, replaces, exchange):
    """Only a rename changes what a reader sees, so these are all the states that a kill can leave."""
    for number in range(bench.calls(WRITES[name], replaces, exchange)["rename"]):
        assert trial(bench, WRITES[name], replaces, exchange, "kill", ["rename", number + 1]) == "killed"


def test_random_faults(bench, capsys):
    ends, failures = Counter(), []
    for seed in SEEDS:
        chance = random.Random(seed)
        name, replaces, exchange = chance.choice(list(WRITES)), chance.random() < 0.6, chance.random() < 0.6
        write = WRITES[name]
        fault = chance.choice(FAULTS + SOURCE_FAULTS * (write.verb == "convert"))
        call, count = chance.choice(sorted(bench.calls(write, replaces, exchange).items()))
        moment = None if fault == "read-only" and chance.random() < 0.3 else [call, chance.randint(1, count)]
        try:
            ends[fault, trial(bench, write, replaces, exchange, fault, moment, seed)] += 1
        except Exception as error:
            error.add_note(f"Trial {seed}: {name}, {replaces=}, {exchange=}, {fault} at {moment}")
            failures.append(error)
    with capsys.disabled():
        print("\n" + "; ".join(f"{fault}, {end}: {count}" for (fault, end), count in sorted(ends.items())))
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(SEEDS)} trials failed", failures)
