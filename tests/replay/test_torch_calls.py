"""PyTorch's own calls. Its CPU kernels give the right results, in each dtype."""

import subprocess
import sys

import ascend_runner as ar
import pytest
import torch
from ascend_runner._replay.pytorch import functions
from helpers import cli
from torch_records import records, spoiled

DTYPES = torch.float32, torch.float16, torch.bfloat16
OWNERS = {"Tensor": torch.Tensor, "Torch": torch, "Functional": torch.nn.functional}


def calls(dtype):
    random = torch.Generator().manual_seed(0)

    def t(*shape, scale=1.0):
        return (torch.randn(shape, generator=random) * scale).to(dtype)

    x, y, image, positive = (
        t(3, 40, 70, scale=2),
        t(3, 40, 70),
        t(2, 6, 12, 12),
        t(40, 70).abs() + 0.1,
    )
    rows, q, kv = torch.randint(40, (25,), generator=random), t(2, 4, 9, 16), t(2, 2, 11, 16)
    smooth = (
        "gelu silu hardswish hardsigmoid mish softplus elu selu leaky_relu logsigmoid relu relu6"
    )
    yield from ((f"Functional.{name}", [x], {}) for name in smooth.split())
    unary = "sigmoid tanh sin cos exp erf expm1 square neg floor abs atan sinh"
    yield from ((f"Torch.{name}", [x], {}) for name in unary.split())
    yield from (
        (f"Tensor.{x}", [positive], {})
        for x in ["log", "log1p", "log2", "sqrt", "rsqrt", "reciprocal"]
    )
    binary = "__add__ __iadd__ __rsub__ __mul__ __truediv__ __gt__ __mod__ mul_"
    yield from ((f"Tensor.{name}", [x, z], {}) for name in binary.split() for z in (positive, 0.37))
    yield from (
        (f"Torch.{name}", [x, -1], {})
        for name in ["sum", "mean", "cumsum", "logsumexp", "var", "std"]
    )
    yield from (
        (f"Torch.{name}", [x, 1], {})
        for name in ["max", "min", "sort", "argmax", "amax", "softmax"]
    )
    for mask in None, t(9, 11) > -1, t(2, 1, 9, 11):
        named = {"attn_mask": mask, "is_causal": mask is None, "enable_gqa": True}
        yield "Functional.scaled_dot_product_attention", [q, kv, kv.flip(2)], named
    yield from [
        ("Functional.gelu", [x], {"approximate": "tanh"}),
        ("Functional.linear", [x, t(33, 70), t(33)], {}),
        ("Functional.linear", [x[0, 0]], {"weight": t(33, 70)}),
        ("Functional.layer_norm", [x, [40, 70]], {}),
        ("Functional.layer_norm", [x + 3, [70], t(70), t(70), 1e-3], {}),
        ("Functional.softmax", [x], {"dim": -1, "dtype": torch.float32}),
        ("Functional.log_softmax", [x, -1], {}),
        ("Functional.cross_entropy", [x[0], rows.repeat(2)[:40]], {"reduction": "none"}),
        ("Functional.group_norm", [image, 3, t(6), t(6)], {}),
        ("Functional.batch_norm", [image, t(6), t(6).abs() + 0.1, t(6), t(6)], {}),
        ("Functional.batch_norm", [image, None, None, t(6), t(6), True], {}),
        ("Functional.normalize", [x], {"dim": -1}),
        ("Functional.conv2d", [image, t(4, 3, 3, 3), t(4), [2, 1], [1, 1], [1, 2], 2], {}),
        ("Functional.conv1d", [x, t(5, 40, 3)], {"padding": "same"}),
        ("Functional.conv_transpose2d", [image, t(6, 2, 2, 2)], {"stride": 2}),
        ("Functional.avg_pool2d", [image, 3], {}),
        ("Functional.max_pool2d", [image, 2], {}),
        ("Functional.interpolate", [image], {"scale_factor": 1.5, "mode": "bilinear"}),
        ("Functional.embedding", [rows, x[0]], {}),
        ("Functional.pad", [x, [1, 2]], {"value": 2.5}),
        ("Functional.dropout", [x, 0.5, False], {}),
        ("Tensor.__matmul__", [x, y.mT], {}),
        ("Tensor.__truediv__", [rows, 7], {}),
        ("Tensor.masked_fill_", [x, y > 0, -float("inf")], {}),
        ("Tensor.index_add_", [x[0], 0, rows, y[0, :25]], {}),
        ("Tensor.addcdiv_", [x, y, positive], {"value": -0.1}),
        ("Tensor.lerp_", [x, y, 0.1], {}),
        ("Tensor.pow", [x, 3], {}),
        ("Tensor.to", [x, torch.bfloat16], {}),
        ("Tensor.repeat", [x, 2, 1, 1], {}),
        ("Torch.add", [x, y], {"alpha": 0.3}),
        ("Torch.addmm", [t(40), x[0], y[0].T], {}),
        ("Torch.arange", [0, 3, 0.25], {"dtype": dtype}),
        ("Torch.cat", [[x, y[:0], y]], {"dim": 0}),
        ("Torch.einsum", ["bij,bkj->bik", x, y], {}),
        ("Torch.topk", [x, 5], {}),
        ("Torch.where", [y > 0, x, y], {}),
    ]


def ran(name, args, kwargs):
    owner, own = name.split(".")
    copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in args]
    return getattr(OWNERS[owner], own)(*copies, **kwargs)


def verdicts(path):
    return [(x.type, x.verdict, x.reason) for x in ar.replay(path).operators]


@pytest.mark.parametrize("dtype", DTYPES)
def test_right_results_are_ok_and_spoiled_ones_are_wrong(tmp_path, dtype):
    right = [(*call, ran(*call)) for call in calls(dtype)]
    assert [x for x in verdicts(records(tmp_path / "a", *right)) if x[1] != "ok"] == []
    # The largest result of these is infinite, or is a remainder that may as well wrap round.
    unspoilt = "Tensor.masked_fill_", "Tensor.__mod__"
    wrong = [(*call, spoiled(y)) for *call, y in right if call[0] not in unspoilt]
    missed = [x[:2] for x in verdicts(records(tmp_path / "b", *wrong)) if x[1] != "wrong"]
    # So small an error is what HF32 gives.
    assert all("conv" in name and verdict == "unchecked" for name, verdict in missed), missed


def test_autocast_rounds_the_operands_first(tmp_path):
    chosen = [
        x
        for x in calls(torch.float32)
        if any(y in x[0] for y in ("linear", "conv", "matmul", "attention"))
    ]
    with torch.autocast("cpu", torch.bfloat16):
        right = [(*call, ran(*call)) for call in chosen]
    assert [x for x in verdicts(records(tmp_path, *right)) if x[1] != "ok"] == []


def test_among_equal_values_any_index_is_right(tmp_path):
    x, values = torch.tensor([[1.0, 5, 5, 2]]), torch.tensor([[5.0, 5]])
    picks = [(values, torch.tensor([at])) for at in ([1, 2], [2, 1], [1, 1], [1, 3], [1, 9])]
    found = verdicts(records(tmp_path, *(("Torch.topk", [x, 2], {}, y) for y in picks)))
    assert [x[1] for x in found] == ["ok", "ok", "wrong", "wrong", "wrong"]


def test_every_listed_name_is_pytorchs():
    owners = *OWNERS.values(), torch.linalg
    for name in functions._FAMILY_OF:
        assert any(
            hasattr(x, y) for x in owners for y in (name, f"_{name}", f"{name}_", f"__{name}__")
        ), name


@pytest.mark.parametrize(
    "name",
    [
        "Torch.save",
        "Torch.load",
        "Torch.os.system",
        "Torch.add.__globals__",
        "Tensor.apply_",
        "Torch.randn",
    ],
)
def test_a_dump_cannot_choose_what_is_called(tmp_path, name):
    x = torch.ones(2)
    result = ar.replay(records(tmp_path / "d", (name, [x, str(tmp_path / "made")], {}, x)))
    assert [(x.verdict, x.is_covered) for x in result.operators] == [("unchecked", False)]
    with pytest.raises(ar.Error, match="has no reproducer"):
        result.reproducer(result.operators[0].op).save(tmp_path / "bug")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "args", "reason"),
    [
        ("Functional.dropout", [torch.ones(2), 0.5, True], "is random"),
        ("Tensor.repeat", [torch.ones(2), 10**10], "20,000,000,000 elements"),
        ("Torch.arange", [10**11], "100,000,000,000 elements"),
        ("Torch.matmul", [torch.ones(2), torch.ones(3)], "PyTorch refuses"),
    ],
)
def test_what_cannot_be_recomputed_is_no_pass(tmp_path, name, args, reason):
    result = ar.replay(records(tmp_path, (name, args, {}, torch.ones(2, dtype=torch.int64))))
    assert result.status == 2
    assert reason in result.operators[0].reason


def test_without_torch_the_extra_is_named(tmp_path, monkeypatch):
    x = torch.ones(2, 2)
    records(tmp_path, ("Torch.add", [x, x], {}, 2 * x), ("Functional.linear", [x, x], {}, 2 * x))
    monkeypatch.setitem(sys.modules, "torch", None)
    result = ar.replay(tmp_path, allow_unchecked=True)
    assert ([x.verdict for x in result.operators], result.status) == (["unchecked", "ok"], 2)
    assert "ascend-runner[torch]" in result.summary()


def test_the_reproducer_is_plain_pytorch(tmp_path):
    x, text = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)).bfloat16(), "ij,kj->ik"
    dump = records(tmp_path / "d", ("Torch.einsum", [text, x, x], {}, spoiled(x @ x.T)))
    assert cli("replay", dump, "--emit", tmp_path / "bug").returncode == 1
    script = tmp_path / "bug/reproduce.py"
    assert "ascend_runner" not in script.read_text()
    run = "import runpy, sys, torch; {}; sys.argv[1:] = []; runpy.run_path({!r})"
    for kernel, status in ("pass", 0), ("torch.einsum = lambda _, a, b: a @ b.T * 1.1", 1):
        command = [sys.executable, "-c", run.format(kernel, str(script))]
        assert subprocess.run(command, check=False).returncode == status
    assert ar.Reproducer.load(tmp_path / "bug").record["op"] == "0/Torch.einsum.0.forward"
