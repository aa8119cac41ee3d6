"""The how-to pages quote the example DAGs, which other tests run."""

import re

import pytest

from tests.support import ROOT


def squeezed(code):
    return re.sub(r"\s+", "", code)


@pytest.mark.parametrize("page", ["scheduled", "ad-hoc", "reuse", "operators"])
def test_a_pages_code_is_in_the_files_that_it_links_to(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    sources = [squeezed((ROOT / path).read_text()) for path in re.findall(r"\(\.\./(dags/\S+\.py)\)", text)]
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        assert any(squeezed(block) in source for source in sources), block
