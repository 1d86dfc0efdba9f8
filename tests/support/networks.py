"""Vision and audio networks with random weights, at full size or tiny, and their export to ONNX."""

import warnings

import numpy as np
import torch
import transformers as tf
from torch import nn


def block(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.SiLU):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return x + y


class Excitation(nn.Sequential):
    def __init__(self, width):
        narrow = max(width // 32 * 8, 8)
        pool, gate = nn.AdaptiveAvgPool2d(1), nn.Hardsigmoid()
        super().__init__(
            pool, nn.Conv2d(width, narrow, 1), nn.ReLU(), nn.Conv2d(narrow, width, 1), gate
        )

    def forward(self, x):
        return x * super().forward(x)


def mobilenet_v3(is_tiny):
    """Kernel, inner width, width and stride are those of MobileNetV3-Large."""
    rows = [(3, 16, 16, 1), (3, 64, 24, 2), (3, 72, 24, 1), (5, 72, 40, 2), *[(5, 120, 40, 1)] * 2]
    rows += [(3, 240, 80, 2), (3, 200, 80, 1), *[(3, 184, 80, 1)] * 2, (3, 480, 112, 1)]
    rows += [(3, 672, 112, 1), (5, 672, 160, 2), *[(5, 960, 160, 1)] * 2]
    layers, width = [block(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for at, (kernel, inner, new, stride) in enumerate(rows[2:7] if is_tiny else rows):
        active = nn.ReLU if inner <= 120 else nn.Hardswish
        parts = [block(width, inner, activation=active)] if inner != width else []
        parts += [block(inner, inner, kernel, stride, inner, active)]
        parts += [Excitation(inner)] if kernel == 5 or at > 9 else []
        kind = Residual if (new, stride) == (width, 1) else nn.Sequential
        layers.append(kind(*parts, block(inner, new, activation=nn.Identity)))
        width = new
    last, head, classes = (32, 16, 10) if is_tiny else (960, 1280, 1000)
    layers += [block(width, last, activation=nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(last, head), nn.Hardswish(), nn.Linear(head, classes))


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, count=1):
        super().__init__()
        half = outputs // 2
        self.first, self.last = block(inputs, outputs), block((2 + count) * half, outputs)
        self.steps = nn.ModuleList(
            Residual(block(half, half, 3), block(half, half, 3)) for _ in range(count)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for step in self.steps:
            parts.append(step(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Like YOLOv8n: a pyramid of pools, upsampling, and boxes that are decoded in the model."""

    def __init__(self, is_tiny):
        super().__init__()
        w = 2 if is_tiny else 16
        self.stem = nn.Sequential(
            block(3, w, 3, 2), block(w, 2 * w, 3, 2), CrossStage(2 * w, 2 * w)
        )
        self.down = nn.ModuleList(
            nn.Sequential(block(n * w, 2 * n * w, 3, 2), CrossStage(2 * n * w, 2 * n * w, count))
            for n, count in ((2, 1 if is_tiny else 2), (4, 1 if is_tiny else 2), (8, 1))
        )
        self.narrow, self.pooled = block(16 * w, 8 * w), block(32 * w, 16 * w)
        self.up = nn.ModuleList([CrossStage(24 * w, 8 * w), CrossStage(12 * w, 4 * w)])
        self.heads = nn.ModuleList(
            nn.Sequential(block(n * w, 4 * w, 3), nn.Conv2d(4 * w, 84, 1)) for n in (16, 8, 4)
        )

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.down:
            maps.append(stage(maps[-1]))
        pools = [self.narrow(maps.pop())]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        levels = [self.pooled(torch.cat(pools, 1))]
        for stage in self.up:
            larger = nn.functional.interpolate(levels[-1], scale_factor=2)
            levels.append(stage(torch.cat([larger, maps.pop()], 1)))
        rows = []
        for head, level in zip(self.heads, levels, strict=True):
            y = head(level).sigmoid()
            cells = torch.meshgrid(
                torch.arange(y.shape[2]), torch.arange(y.shape[3]), indexing="ij"
            )
            rows.append(torch.cat([y[:, :2] * 2 + torch.stack(cells), y[:, 2:]], 1).flatten(2))
        return torch.cat(rows, 2)


class TextReader(nn.Module):
    """Convolutions and then a bidirectional LSTM along the image, as CRNN."""

    def __init__(self, is_tiny):
        super().__init__()
        w = 4 if is_tiny else 64
        stages = (1, w, 2), (w, 2 * w, 2), (2 * w, 4 * w, (2, 1)), (4 * w, 8 * w, (4, 1))
        self.features = nn.Sequential(
            *(
                nn.Sequential(block(a, b, 3, activation=nn.ReLU), nn.MaxPool2d(pool))
                for a, b, pool in stages
            )
        )
        self.lstm, self.letters = nn.LSTM(8 * w, 4 * w, 2, bidirectional=True), nn.Linear(8 * w, 37)

    def forward(self, x):
        return self.letters(self.lstm(self.features(x).squeeze(2).permute(2, 0, 1))[0]).log_softmax(
            2
        )


class First(nn.Module):
    """The first output of one of transformers' models."""

    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


def of_transformers(kind, tiny, full=None, **options):
    return lambda is_tiny: First(
        kind(kind.config_class(**(tiny if is_tiny else full or {}))), **options
    )


ENCODER = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
SEQ2SEQ = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
}
SEQ2SEQ |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32], "depths": [1, 2, 1]}
RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
EFFICIENT = {
    "in_channels": [32, 16, 24],
    "out_channels": [16, 24, 40],
    "kernel_sizes": [3, 3, 5],
    "strides": [1, 2, 2],
}
EFFICIENT |= {
    "num_block_repeats": [1, 2, 1],
    "expand_ratios": [1, 6, 6],
    "hidden_dim": 320,
    "width_coefficient": 0.25,
}
EFFICIENT_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
SPEECH = {
    "conv_dim": [8] * 3,
    "conv_stride": [5, 2, 2],
    "conv_kernel": [10, 3, 2],
    "num_conv_pos_embeddings": 16,
}
SPEECH |= {"num_conv_pos_embedding_groups": 2, **ENCODER}
WHISPER = {
    "vocab_size": 99,
    "num_mel_bins": 8,
    "max_source_positions": 20,
    "max_target_positions": 16,
    **SEQ2SEQ,
}
WHISPER |= dict.fromkeys(
    ["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0
)


def detr(_):
    backbone = tf.ResNetConfig(**RESNET, out_features=["stage3"])
    return First(
        tf.DetrForObjectDetection(tf.DetrConfig(backbone_config=backbone, num_queries=5, **SEQ2SEQ))
    )


def whisper(is_tiny):
    return tf.WhisperModel(tf.WhisperConfig(**WHISPER if is_tiny else {}))


class WhisperDecoder(nn.Module):
    def __init__(self, is_tiny):
        super().__init__()
        self.decoder = whisper(is_tiny).decoder

    def forward(self, x, y):
        # Without a mask, transformers looks for packed sequences in a way that cannot be traced.
        return self.decoder(x, torch.ones_like(x), y, use_cache=False)[0]


IMAGES = [[(2, 3, 64, 96)], [(1, 3, 96, 32)]]
# Each has its maker, and the inputs' shapes at two sizes. The axes that differ are dynamic.
NETWORKS = {
    "ResNet": (
        of_transformers(tf.ResNetForImageClassification, RESNET, {"num_labels": 1000}),
        IMAGES,
    ),
    "MobileNetV3": (mobilenet_v3, IMAGES),
    "EfficientNet": (
        of_transformers(tf.EfficientNetModel, EFFICIENT | {"depth_coefficient": 1.0}, EFFICIENT_B0),
        IMAGES,
    ),
    "detector": (Detector, IMAGES),
    "DETR": (detr, IMAGES),
    "ViT": (
        of_transformers(tf.ViTModel, ENCODER | {"image_size": 32}, interpolate_pos_encoding=True),
        IMAGES,
    ),
    "DINOv2": (
        of_transformers(
            tf.Dinov2Model,
            ENCODER | {"image_size": 32, "patch_size": 8},
            {"hidden_size": 384, "num_attention_heads": 6},
        ),
        IMAGES,
    ),
    "text reader": (TextReader, [[(2, 1, 32, 40)], [(3, 1, 32, 24)]]),
    "wav2vec2": (of_transformers(tf.Wav2Vec2ForCTC, SPEECH), [[(2, 700)], [(1, 431)]]),
    "Whisper encoder": (
        lambda is_tiny: First(whisper(is_tiny).encoder),
        [[(2, 8, 40)], [(3, 8, 40)]],
    ),
    "Whisper decoder": (
        WhisperDecoder,
        [[(2, 5), (2, 20, 16)], [(3, 9), (3, 20, 16)]],
    ),
}


def inputs_for(shapes):
    """With two inputs, the first is tokens."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "float32") for shape in shapes]
    return dict(
        zip(
            "xy",
            [rng.integers(0, 99, shapes[0]), arrays[1]] if arrays[1:] else arrays,
            strict=False,
        )
    )


def prepared(make, is_tiny, shapes):
    """With weights and statistics under which values neither die out nor grow."""
    torch.manual_seed(0)
    module = make(is_tiny).eval()
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.5, 1), nn.init.normal_(layer.bias, 0, 0.2)
            layer.train().momentum = 1
    with torch.no_grad():
        module(*map(torch.from_numpy, inputs_for(shapes).values()))
    return module.eval()


def export(module, path, sizes, dynamo):
    example = tuple(map(torch.from_numpy, (inputs := inputs_for(sizes[0])).values()))
    changing = [
        [at for at, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
        for shapes in zip(*sizes, strict=True)
    ]
    options = {"dynamic_shapes": [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in changing]}
    if not dynamo:
        axes = {x: {at: f"{x}{at}" for at in own} for x, own in zip(inputs, changing, strict=True)}
        options = {"dynamic_axes": axes, "opset_version": 17}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": list(inputs), "output_names": ["out"]}
        torch.onnx.export(module, example, path, dynamo=dynamo, verbose=False, **names, **options)
    return path
