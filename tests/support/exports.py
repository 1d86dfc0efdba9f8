"""Small models of transformers, exported to ONNX by PyTorch."""

import warnings

import numpy as np
import torch
import transformers

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
MODELS = {
    "bert": (transformers.BertModel, {"intermediate_size": 48}),
    "gpt2": (transformers.GPT2LMHeadModel, {"bos_token_id": 0, "eos_token_id": 0}),
    "t5": (
        transformers.T5ForConditionalGeneration,
        {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2},
    ),
    "llama": (transformers.LlamaForCausalLM, {"intermediate_size": 48, "num_key_value_heads": 2}),
}


class Logits(torch.nn.Module):
    def __init__(self, name, attention):
        super().__init__()
        torch.manual_seed(0)
        kind, own = MODELS[name]
        self.model = kind(kind.config_class(**SIZES, **own, attn_implementation=attention))
        self.name = name
        self.eval()

    def forward(self, ids, mask):
        options = {"bert": {}, "t5": {"decoder_input_ids": ids, "use_cache": False}}
        own = options.get(self.name, {"use_cache": False})
        return self.model(input_ids=ids, attention_mask=mask, **own)[0]

    def expected(self, inputs):
        return self(*map(torch.from_numpy, inputs.values())).detach().numpy()


def padded_batch(rows, length):
    ids = np.random.default_rng(0).integers(1, 99, (rows, length))
    return {"ids": ids, "mask": (np.arange(length) < length - 2 * np.arange(rows)[:, None]) * 1}


def export(module, path, dynamo):
    axes = dict.fromkeys(["ids", "mask"], {0: "batch", 1: "length"})  # noqa: RUF024
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "opset_version": 14}
    example = tuple(map(torch.from_numpy, padded_batch(2, 7).values()))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(axes), "output_names": ["y"]}
        torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **names, **options)
    return path
