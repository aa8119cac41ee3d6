"""Made-up reviews of a ferry, and their vocabulary."""

from itertools import product
from pathlib import Path

LABELS = ("negative", "positive")
_SUBJECTS = ("the crossing", "the crew", "our cabin", "the food", "this ferry")
_LINKS = ("was", "was really", "seemed")
_OPINIONS = (
    ("awful", "late", "dirty", "rude", "slow", "noisy"),
    ("great", "punctual", "clean", "kind", "fast", "calm"),
)

REVIEWS = [
    (" ".join(words), n) for n, opinions in enumerate(_OPINIONS) for words in product(_SUBJECTS, _LINKS, opinions)
]
WORDS = ["<none>", *sorted({word for text, _ in REVIEWS for word in text.split()})]
"""A word's position is its token. Token 0 is padding, or a word that is not here."""


def write_vocabulary(path: str) -> str:
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("\n".join(WORDS) + "\n")
    return str(file)
