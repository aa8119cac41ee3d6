"""The page: one file that holds its style, its script and its data, and may load nothing else."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import msgspec

_SCRIPTS = ("widgets.js", "model.js", "tree.js", "page.js")


def render(document: Mapping[str, Any]) -> bytes:
    """The script reads `document` as JSON and shows each string as text. With no "<", none can end its element."""
    data = msgspec.json.encode(document).decode().replace("<", "\\u003c")
    page = Template(_read("page.html"))
    return page.substitute(policy=policy(), style=_read("page.css"), script=_read(*_SCRIPTS), data=data).encode()


def policy() -> str:
    """A Content-Security-Policy that allows the page's own style and script, and no request."""
    style, script = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (_read("page.css"), _read(*_SCRIPTS))
    )
    return f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:"


@cache
def _read(*names: str) -> str:
    return "".join((files("tensorferry.report") / name).read_text("utf-8") for name in names)
