"""The page, from `inspect --html` and from what a stage's worker sends."""

import json
import random
import subprocess
import sys

import jax
import numpy as np
import pytest
from playwright.sync_api import expect

import tensorferry
from tensorferry import DestinationError
from tensorferry.report import packing, page
from tensorferry.stages.worker import EVENT_MARK, MODULE
from tests.report.reading import Report
from tests.support import ROOT, read_safetensors, snapshot, write_safetensors

ONE = np.ones(1, "float32")


@pytest.fixture
def inspected(tab, tmp_path):
    def open_it(path):
        tensorferry.inspect(path, html=tmp_path / "page.html")
        return Report.at(tab, (tmp_path / "page.html").as_uri())

    return open_it


@pytest.fixture
def staged(tab, tmp_path):
    def open_it(stage, **fields):
        events = run_worker(stage, **fields)
        details = packing.unpack("".join(event["report"][1] for event in events if "report" in event))
        (tmp_path / "page.html").write_bytes(page.render(details | {"result": events[-1]["result"]}))
        return Report.at(tab, (tmp_path / "page.html").as_uri())

    return open_it


def run_worker(stage, **fields):
    order = {"version": tensorferry.__version__, "stage": stage, "fields": fields, "python_path": [str(ROOT)]}
    done = subprocess.run(
        [sys.executable, "-m", MODULE], input=json.dumps(order, default=str), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return [json.loads(line.removeprefix(EVENT_MARK)) for line in done.stdout.splitlines()]


def save_twice(folder):
    tensorferry.save(folder, {"inner": ONE})
    return {"outer": ONE, "second": ONE}


def test_the_command_writes_the_tree_sizes_dtypes_and_shardings(tab, tmp_path):
    mesh = jax.make_mesh((2, 1, 4), ("data", "idle", "model"))
    kernel = jax.device_put(np.ones((8, 1000), "bfloat16"), jax.NamedSharding(mesh, jax.P(("data", "idle"), "model")))
    layers = {f"layer_{number}": {"kernel": kernel, "bias": np.ones(250, "float16")} for number in (10, 2, 1)}
    tensorferry.save(tmp_path / "run", layers | {"note": "sesame"}, step=7, metadata={"token": "sesame"})
    command = [sys.executable, "-m", "tensorferry", "inspect", tmp_path / "run", "--html", tmp_path / "new/page.html"]
    assert "6 tensors" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "sesame" not in (tmp_path / "new/page.html").read_text()

    report, split = Report.at(tab, (tmp_path / "new/page.html").as_uri()), "P(data, model) on data=2, model=4"
    assert "step 7" in tab.locator("header").inner_text()
    tiles = {"Tensors": "6", "Values": "24.8 thousand", "Size": "49.5 kB", "Verification": "Not run here"}
    assert report.tiles() == tiles
    assert report.rows("sizes") == [["layer_*/kernel", "48 kB"], ["layer_*/bias", "1.5 kB"]]
    widths = [bar.bounding_box()["width"] for bar in tab.locator("#sizes .bar i").all()]
    assert widths[0] / widths[1] == pytest.approx(32, rel=0.05)
    assert report.rows("dtypes") == [["bfloat16", "3 tensors", "48 kB"], ["float16", "3 tensors", "1.5 kB"]]
    assert report.rows("shardings") == [[split, "3 tensors", "48 kB"]]
    assert report.rows("tensors")[:3] == [
        ["▾layer_1/", "2 tensors", "16.5 kB"],
        ["bias", "float16", "(250)", "500 B"],
        ["kernel", "bfloat16", "(8, 1000)", split, "16 kB"],
    ]
    tab.get_by_role("button", name="Collapse").click()
    assert [row[0] for row in report.rows("tensors")] == ["▸layer_1/", "▸layer_2/", "▸layer_10/"]
    tab.get_by_text("layer_2/").click()
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")
    assert "layer_2/bias" in report.text("chosen")

    for query, found in {" FLOAT16 ": 3, "layer_1*kern": 2, "bias _2": 1, "model=4": 3, "(((": 0}.items():
        assert report.search(query).startswith(f"{found} of 6 tensors"), query
    tab.locator("#sizes").get_by_text("layer_*/bias").click()
    expect(tab.get_by_role("status")).to_have_text("3 of 6 tensors, 1.5 kB")
    report.require_calm()


def test_the_page_does_not_replace_other_things(tmp_path, llama):
    before = snapshot(llama)
    for target in (llama, llama / "config.json"):
        with pytest.raises(DestinationError, match=r"not an \.html file"):
            tensorferry.inspect(llama, html=target)
    assert snapshot(llama) == before
    (tmp_path / "OLD.HTML").write_text("old")
    tensorferry.inspect(llama, html=tmp_path / "OLD.HTML")
    assert "embed_tokens" in (tmp_path / "OLD.HTML").read_text()


def test_names_stay_text(staged, tab, tmp_path):
    names = ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "__proto__"]
    names += ["$data ${script} &amp; \"'`\\", "constructor", "重み 🙂", "a\u202eb\tc"]
    write_safetensors(source := tmp_path / "<b>in", dict.fromkeys(names, ONE))
    report = staged("convert", source=source, destination=tmp_path / "<i>out", dtype="bf16")
    shown = {*names[:-1], "a\\u{202e}b\\u{9}c"}
    for rows in (report.rows("sizes"), report.rows("tensors"), report.changes("Cast")[1]):
        assert {row[0] for row in rows} == shown
    assert str(source) in report.text("provenance") and "<i>out" in tab.locator("header").inner_text()
    assert tab.locator("img").count() == 0 and tab.locator("script").count() == 2
    report.require_calm()


@pytest.mark.parametrize("seed", range(3))
def test_every_tensor_has_one_row_whatever_its_name(inspected, tab, tmp_path, seed):
    chance = random.Random(seed)
    names = {"".join(chance.choices("ab..", k=chance.randint(1, 5))) for _ in range(12)} | {"a." * 3000}
    write_safetensors(tmp_path / "in", {name: np.ones(size, "int8") for size, name in enumerate(names)})
    report = inspected(tmp_path / "in")
    tab.get_by_role("button", name="Expand all").click()
    assert sorted(row[-2] for row in report.rows("tensors") if "int8" in row) == sorted(
        f"({size})" for size in range(len(names))
    )


def test_a_hundred_thousand_tensors(staged, tab, tmp_path):
    names = [f"layers.{layer}.experts.{expert}.weight" for layer in range(100) for expert in range(1000)]
    write_safetensors(tmp_path / "in", dict.fromkeys(names, ONE))
    report = staged("convert", source=tmp_path / "in", destination=tmp_path / "out", dtype="bf16")
    assert report.changes("Cast") == ("100,000", [["layers.*.experts.*.weight", "float32 → bfloat16", "× 100,000"]])  # noqa: RUF001
    tab.get_by_role("button", name="Expand all").click()
    tab.locator("#tensors .list").evaluate("list => list.scrollTop = list.scrollHeight")
    expect(tab.locator("#tensors .row").last).to_contain_text("layers.99.experts.999.weight")
    assert tab.locator("*").count() < 1000
    assert report.search("s.42.*s.777.") == "1 of 100,000 tensors, 2 B"
    assert report.rows("tensors")[0][0] == "layers.42.experts.777.weight"


def test_a_conversion_says_what_was_renamed_cast_and_left_out(staged, tmp_path, models):
    source, out = models / "qwen3/maxtext-train", tmp_path / "out"
    report = staged("convert", source=source, destination=out, to="hf", base=models / "qwen3/hf", dtype="bf16")
    written, (renamed, rows) = read_safetensors(out), report.changes("Renamed")
    assert renamed == report.changes("Cast")[0] == report.tiles()["Tensors"] == str(len(written))
    query = ["params/params/decoder/layers/self_attention/query/kernel", "→", "model.layers.*.self_attn.q_proj.weight"]
    assert query in [row[:3] for row in rows]
    not_weights = [name for name in tensorferry.inspect(source)["tensors"] if not name.startswith("params/")]
    count, rows = report.changes("Left out")
    assert count == str(len(not_weights)) and rows[0][0].startswith("opt_state/")
    assert report.search("query/kernel").startswith(f"{sum('q_proj' in name for name in written)} of ")
    assert {"Read metadata and plan", "Read and write", "Commit"} <= {row[0] for row in report.rows("time")}
    assert str(source) in report.text("provenance")


def test_verification_and_comparison(staged, tmp_path):
    write_safetensors(good := tmp_path / "good", {"a": ONE, "b": np.ones(3, "float32")})
    write_safetensors(bad := tmp_path / "bad", {"a": ONE * 3, "b": np.array([np.nan, np.inf, np.nan], "float32")})
    assert staged("verify", source=good).tiles()["Verification"] == "Passed"
    report = staged("verify", source=bad)
    assert report.tiles()["Verification"] == "Failed"
    assert report.rows("verification") == [["b", "2 NaN, 1 infinite"]]
    report = staged("diff", source=bad, other=good)
    assert report.tiles()["Verification"] == "Failed"
    assert ["a", "differs in values, by up to 2.00"] in report.rows("verification")


def test_an_export_shows_its_validation(staged, tmp_path):
    tensorferry.save(tmp_path / "in", np.ones(4, "float32"))
    fields = {"function": "jax.numpy:multiply", "inputs": "float32[4]"}
    report = staged("export", source=tmp_path / "in", destination=tmp_path / "out", **fields)
    assert report.tiles()["Verification"] == "Passed" and "matched its function" in report.text("verification")
    assert "Validate" in report.text("time")


def test_what_a_function_saves_itself_is_not_reported(staged, tmp_path):
    fields = {"function": f"{__name__}:save_twice", "arguments": {"folder": tmp_path / "inner"}}
    report = staged("save", destination=tmp_path / "out", **fields)
    assert [row[0] for row in report.rows("tensors")] == ["outer", "second"]
    assert "Run the function" in report.text("time")


def test_a_report_that_is_too_large_or_damaged_gives_way(monkeypatch):
    monkeypatch.setattr(packing, "MAX_PACKED_BYTES", 1000)
    text = packing.pack({"stage": "save", "contents": random.Random(0).randbytes(2000).hex()})
    kept = {name: json.loads(bytes(value)) for name, value in packing.unpack(text).items()}
    assert kept == {"stage": "save", "contents": None, "too_large": True}
    for damaged in ("", text[:-8], text[8:], text[:40] + "AAAA" + text[44:]):
        assert packing.unpack(damaged) == {}
