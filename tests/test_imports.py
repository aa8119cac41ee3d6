"""Imports point one way: see docs/architecture.md."""

import ast

from tests.support import ROOT

# Each may import only those after it. The modules directly under tensorferry/ that are not named count as "core".
LAYERS = [
    *("operators", "provider", "hooks", "plugin", "__main__", "cli", "commands", "stages", "report", "serving"),
    *("layouts", "loaders", "schema", "readers", "serializer", "team", "core", "storage", "base"),
]
BASE = {"boxes", "documents", "dtypes", "errors", "limits", "machine", "threads", "types", "units", "__version__"}
KNOWS_AIRFLOW = {"operators", "provider", "hooks", "plugin"}


def layer_of(name):
    return name if name in LAYERS else "base" if name in BASE else "core"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_a_layer_imports_only_those_below_it():
    paths = [path for top in ("tensorferry", "operators", "hooks") for path in (ROOT / top).rglob("*.py")]
    assert len(paths) > 100
    for path in set(paths) - {ROOT / "tensorferry/__init__.py"}:
        layer = layer_of(path.relative_to(ROOT).as_posix().removeprefix("tensorferry/").split("/")[0].split(".")[0])
        for package, *rest in imports_of(path):
            assert package not in ("dags", "tests", "benchmarks", "orbax", "flax"), f"{path} imports {package}"
            assert package != "airflow" or layer in KNOWS_AIRFLOW, f"{path} imports Airflow"
            if package == "tensorferry" and rest:
                assert LAYERS.index(layer_of(rest[0])) >= LAYERS.index(layer), f"{path} imports {rest[0]}"
