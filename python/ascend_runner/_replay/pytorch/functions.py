"""The only names that a dump can have PyTorch call, by the way that their results are bounded.

Each is a pure function of its arguments. A name stands for its in-place form too, which is run on
a copy, and for the function in `torch`, in `torch.nn.functional` and on `Tensor`.
"""

import re

_FAMILIES = {
    "exact": """
        abs absolute all amax amin any argwhere bincount bitwise_and bitwise_left_shift bitwise_not
        bitwise_or bitwise_right_shift bitwise_xor broadcast_to bucketize cat ceil chunk clamp
        clamp_max clamp_min clip clone concat concatenate contiguous count_nonzero detach diag
        diagonal embedding eq expand expand_as fill flatten flip floor full_like gather ge getitem
        greater greater_equal gt hardtanh hstack index_copy index_fill index_select invert isfinite
        isin isinf isnan le less less_equal logical_and logical_not logical_or logical_xor lshift lt
        masked_fill masked_scatter masked_select maximum minimum movedim nan_to_num narrow ne neg
        negative nonzero not_equal one_hot ones_like and or xor pad permute pixel_shuffle
        pixel_unshuffle relu relu6 repeat repeat_interleave reshape reshape_as roll round rshift
        scatter searchsorted select sign split squeeze stack swapaxes t take take_along_dim tile
        transpose tril triu trunc unbind unflatten unfold unique unsqueeze view_as vstack where zero
        zeros_like max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d
    """,
    "choice": "argmax argmin argsort max min sort topk",
    "elementary": """
        acos asin atan atan2 cos cosh erf exp exp2 expm1 log log10 log1p log2 reciprocal rsqrt sin
        sinh sqrt tan tanh
    """,
    "arithmetic": """
        add addcdiv addcmul arange celu div divide elu floor_divide floordiv fmod gelu hardsigmoid
        hardswish leaky_relu lerp linspace logsigmoid mish mod mul multiply pow remainder rsub selu
        sigmoid silu softplus softsign square sub subtract true_divide truediv
    """,
    "sum": """
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d addmm avg_pool1d avg_pool2d
        avg_pool3d baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d cumsum dot einsum index_add linear matmul mean mm mv outer scatter_add sum
    """,
    "statistic": """
        batch_norm binary_cross_entropy binary_cross_entropy_with_logits cosine_similarity
        cross_entropy foreach_norm glu grid_sample group_norm instance_norm interpolate kl_div
        l1_loss layer_norm log_softmax logsumexp mse_loss nll_loss norm normalize prelu prod
        rms_norm smooth_l1_loss softmax std var vector_norm
    """,
}
_FAMILY_OF = {name: family for family, names in _FAMILIES.items() for name in names.split()}
_OWNERS = {"Tensor": "torch.Tensor", "Torch": "torch", "Functional": "torch.nn.functional"}
_ELSEWHERE = {"Torch.vector_norm": "torch.linalg.vector_norm"}
_NAME = re.compile(r"(\w+)\.(__([a-z]+)__|_?([a-z]\w*?)_?)", re.ASCII)
DROPPED = ("out", "device", "memory_format", "layout", "pin_memory", "requires_grad", "inplace")
"""Keyword arguments that do not change a result's values."""

# The last autograd node of any other call may be another one on another device.
_STABLE_BACKWARD = """
    add addmm cat conv1d conv2d conv3d cos cross_entropy div embedding exp gelu layer_norm linear
    log log_softmax matmul mean mse_loss mul neg pow relu rsqrt sigmoid silu sin softmax sqrt sub
    sum tanh truediv
"""
STABLE_BACKWARD = frozenset(_STABLE_BACKWARD.split())


def function_of(type: str) -> str | None:
    """`add` for `Torch.add`, `Tensor.add_` and `Tensor.__iadd__`, if it is on the list."""
    if not (found := _NAME.fullmatch(type)) or found[1] not in _OWNERS:
        return None
    special = found[3]
    names = [special, special[1:] * (special[0] in "ir")] if special else [found[4]]
    return next((name for name in names if name in _FAMILY_OF), None)


def family_of(function: str) -> str:
    return _FAMILY_OF[function]


def python_name(type: str) -> str:
    owner, _, name = type.partition(".")
    owners = {**_OWNERS, "NPU": "torch_npu", "_C_ascend": "torch.ops._C_ascend"}
    return _ELSEWHERE.get(type, f"{owners[owner]}.{name}")
