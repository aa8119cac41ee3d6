"""The manual's examples run as written, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, run_python

FIRST = [
    ROOT / "docs" / f"{name}.md" for name in ("getting-started", "checkpoints", "export")
]  # others use their files
PAGES = [*FIRST, *sorted({*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")} - {*FIRST})]
QUOTE_DAGS = {"ad-hoc", "operators", "reuse", "scheduled"}  # the flow tests run those files, and check the quotations


def blocks(language, pages):
    return "\n".join(b for page in pages for b in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))


def test_the_examples_run(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path / "airflow"), "PATH": path}
    run_python(blocks("python", [page for page in PAGES if page.stem not in QUOTE_DAGS]), cwd=tmp_path, env=env)
    subprocess.run(["bash", "-ec", blocks("sh", FIRST)], cwd=tmp_path, env=env, check=True)
    assert {"run", "bundle", "halved", "training", "first-weights.html"} <= set(os.listdir(tmp_path))


def test_every_link_has_its_page_and_heading():
    prose = {page: re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL) for page in PAGES}
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose[page])]
    assert links
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), f"{page.name} links to {link}"
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{page.name} links to {link}"
