"""Confirm that the saved, converted and exported models are one model."""

from importlib.util import find_spec
from itertools import combinations
from tempfile import TemporaryDirectory

import jax
import numpy as np

import tensorferry
from llama_demo import model
from llama_demo.text import TEXT, Tokenizer
from tensorferry.stages.copy import copy
from tensorferry.storage.paths import replace_file, source_path

TOLERANCE = 1e-3
PROMPT = "The ferry leaves"
GENERATED_LENGTH = 24


def compare(trained: str, huggingface: str, exported: str, report: str) -> list[str]:
    """Raise if the logits differ on 16 tokens. The findings are returned, and written to `report`."""
    config, tokenizer = model.read_config(huggingface), Tokenizer(huggingface)
    tokens = np.array([tokenizer.encode(TEXT)[:16]], np.int32)
    program = tensorferry.load_exported(exported)
    params = tensorferry.load(trained)["params"]["params"]
    logits = {
        "the JAX model": jax.jit(lambda params: model.logits(params, tokens, config))(params),
        "the exported program": program(tokens),
    }
    lines = []
    if find_spec("transformers") and find_spec("torch"):
        logits["transformers"] = _transformers_logits(huggingface, tokens)
        lines.append("transformers loaded the folder with no missing or unexpected key.")
    for (first, a), (second, b) in combinations(logits.items(), 2):
        difference = float(np.abs(np.asarray(a) - np.asarray(b)).max())
        lines.append(f"Logits of {first} and {second} differ by at most {difference:.1e}.")
        if not difference <= TOLERANCE:
            raise ValueError(f"{lines[-1]} The limit is {TOLERANCE}.")
    if tokenizer.is_real:
        lines.append(f"The exported program says: {_generate(program, tokenizer)}")
    replace_file(source_path(report), "".join(f"{line}\n" for line in lines).encode())
    return lines


def _transformers_logits(folder: str, tokens: np.ndarray) -> np.ndarray:
    import torch
    from transformers import AutoModelForCausalLM

    with TemporaryDirectory() as scratch:
        on_disk = copy(folder, f"{scratch}/model")["uri"] if folder.startswith("gs://") else folder
        loaded, info = AutoModelForCausalLM.from_pretrained(on_disk, dtype=torch.float32, output_loading_info=True)
    if any(info.values()):
        raise ValueError(f"transformers did not load {folder} cleanly: {info}")
    with torch.no_grad():
        return loaded(torch.tensor(tokens, dtype=torch.long)).logits.numpy()


def _generate(program, tokenizer: Tokenizer) -> str:
    """Greedy decoding to the first full stop. Padding to one length means one compilation."""
    tokens = tokenizer.encode(PROMPT)
    while len(tokens) < GENERATED_LENGTH and not tokenizer.decode(tokens).endswith("."):
        padded = np.pad(np.array([tokens], np.int32), ((0, 0), (0, GENERATED_LENGTH - len(tokens))))
        tokens.append(int(np.asarray(program(padded))[0, len(tokens) - 1].argmax()))
    return tokenizer.decode(tokens)
