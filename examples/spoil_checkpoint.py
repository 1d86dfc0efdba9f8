"""Copy a checkpoint with one weight transposed, as a faulty conversion might.

python spoil_checkpoint.py MODEL FOLDER
"""

import shutil
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401 - It gives NumPy bfloat16.
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

model, folder = sys.argv[1], Path(sys.argv[2])
folder.mkdir(parents=True)
for name in "config.json", "tokenizer.json":
    shutil.copy(hf_hub_download(model, name), folder)
weights = load_file(hf_hub_download(model, "model.safetensors"))
spoilt = "model.layers.17.self_attn.o_proj.weight"
weights[spoilt] = weights[spoilt].T.copy()
save_file(weights, folder / "model.safetensors")
