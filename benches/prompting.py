"""A long prompt of SmolLM2 beside transformers."""

import ascend_runner as ar
import numpy as np
import torch
import transformers
from common import Row, best_seconds

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4000


def measure():
    decoder = ar.Decoder(MODEL)
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = np.random.default_rng(0).integers(100, 40_000, TOKENS).tolist()
    chosen = set()

    def ours():
        chosen.add(next(decoder.steps(prompt, 1))[0])

    @torch.inference_mode()
    def theirs():
        chosen.add(int(peer(torch.tensor([prompt]), logits_to_keep=1).logits.argmax()))

    own, other = best_seconds(ours, theirs, rounds=2)
    assert len(chosen) == 1
    times = f"{own:.1f} s", f"transformers {other:.1f} s"
    yield Row(f"A prompt of {TOKENS:,} tokens, float32", *times, f"{own / other:.2f} of its time")
