"""Apply a real model's linear layer to its whole vocabulary, straight from its file.

The model is sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), a 91 MB download from
huggingface.co. Needs the extra `safetensors` and `pip install huggingface_hub`. The
result is checked against PyTorch, or against NumPy where PyTorch is not installed.
"""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import contractile as ct

NAMES = [
    "embeddings.word_embeddings.weight",
    "encoder.layer.0.intermediate.dense.weight",
    "encoder.layer.0.intermediate.dense.bias",
]
model = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")

layer = ct.linear(*(f"{model}:{name}" for name in NAMES))
print(ct.explain(layer))
with tempfile.TemporaryDirectory() as folder:
    output = Path(folder, "activations.npy")
    ct.store(layer, output, memory="200MB")
    result = np.load(output)

with safe_open(model, framework="numpy") as file:
    words, weight, bias = map(file.get_tensor, NAMES)
if find_spec("torch"):
    import torch

    tensors = map(torch.from_numpy, (words, weight, bias))
    judge, reference = "PyTorch", torch.nn.functional.linear(*tensors).numpy()
else:
    judge, reference = "NumPy", words @ weight.T + bias

np.testing.assert_allclose(result, reference, rtol=0, atol=1e-5, strict=True)
print(f"\n{result.shape[0]} x {result.shape[1]} activations agree with {judge}")
