"""The manual's Python examples run as written."""

import os
import re

from tests.support import ROOT, run_python


def test_the_examples_run(tmp_path):
    pages = [ROOT / "docs" / f"{name}.md" for name in ("checkpoints", "export", "airflow")] + [ROOT / "README.md"]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)]
    run_python("\n".join(blocks), cwd=tmp_path, env=os.environ | {"AIRFLOW_HOME": str(tmp_path / "airflow")})
    assert {"run", "bundle", "halved"} <= set(os.listdir(tmp_path))
