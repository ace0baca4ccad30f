"""Real embeddings: lines of the installed libraries' documentation, through a sentence model."""

from __future__ import annotations

import ast
import importlib.util
from pathlib import Path

import joblib
import numpy as np

from .cases import Settings, Unavailable

LIBRARIES = ("numpy", "scipy", "sklearn")
MOST_TOKENS, BATCH = 24, 64
CACHE = Path.home() / ".cache" / "gpusvm-benchmarks"


def embedded(n_rows: int, settings: Settings) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Unit rows, their sentences, and the subpackage that each came from."""
    if not settings.encoder:
        raise Unavailable("no --encoder")
    cache = joblib.Memory(CACHE, verbose=0).cache
    texts, sources = cache(_sentences)(n_rows)
    return cache(_encode)(texts, settings.encoder), texts, sources


def _sentences(n_rows: int) -> tuple[list[str], np.ndarray]:
    found = {}
    for library in LIBRARIES:
        root = Path(importlib.util.find_spec(library).origin).parent
        for path in sorted(root.glob("*/*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
                    if len(words) >= 5 and path.parent.name != "tests":
                        found[" ".join(words[:MOST_TOKENS])] = f"{library}.{path.parent.name}"
    texts = np.random.default_rng(0).permutation(list(found))[:n_rows].tolist()
    return texts, np.array([found[text] for text in texts])


def _encode(texts: list[str], repository: str) -> np.ndarray:
    """The mean of the tokens' vectors, from a Hugging Face repository with an ONNX model."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.truncation = Truncation(max_length=MOST_TOKENS)
    tokenizer.padding = Padding()
    encoder = tokenizer.compile()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"), options)
    order, parts = np.argsort([len(text) for text in texts]), []  # so that little is padding
    for batch in np.array_split(order, -(-len(texts) // BATCH)):
        tokens = encoder.encode_batch([texts[i] for i in batch])
        ids, mask = (
            np.array([getattr(x, key) for x in tokens]) for key in ("ids", "attention_mask")
        )
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        vectors = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
        parts.append(np.einsum("rtf,rt->rf", vectors[0], mask))
    X = np.concatenate(parts)[order.argsort()]
    return (X / np.linalg.norm(X, axis=1, keepdims=True)).astype(np.float32)
