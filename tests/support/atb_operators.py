"""ATB's operators in NumPy, each with the faults that kernels really have.

A case takes a `Maker`, and gives the operator's name, parameters, inputs and outputs.
"""

import math

import numpy as np
from foreign import binfile
from helpers import BF16, blocked

CASES = {}


class Maker:
    """With `stepwise`, what a kernel may keep in the half type is rounded to it on the way."""

    def __init__(self, dtype, seed=0, fault=None, stepwise=False):
        self.dtype, self.rng = np.dtype(dtype), np.random.default_rng(seed)
        self.fault, self.stepwise = fault, stepwise

    def normal(self, *shape, scale=1.0, mean=0.0):
        return self.done(self.rng.normal(mean, scale, shape))

    def done(self, x):
        """Rounded to the dtype, and held as float32."""
        return np.asarray(x).astype(self.dtype).astype("float32")

    def step(self, x):
        return self.done(x) if self.stepwise else x

    def unless(self, fault, right, wrong):
        return wrong if self.fault == fault else right

    def stored(self, x):
        return x.astype(self.dtype) if getattr(x, "dtype", None) == np.float32 else x


def case(*faults, **variants):
    """`variants` are keyword arguments by the name of the case."""

    def register(function):
        for name, options in (variants or {"": {}}).items():
            run = lambda m, options=options: function(m, **options)  # noqa: E731
            CASES[f"{function.__name__} {name}".strip()] = run, faults
        return function

    return register


def ints(*values):
    return np.array(values, "int32")


def sigmoid(m, x):
    return m.step(1 / m.step(1 + m.step(np.exp(-x))))


@case(
    "scale", "tail", "transpose",
    defaults={}, long={"k": 16384}, offset={"k": 16384, "mean": 0.5}, no_bias={"hasBias": False},
    plain={"transposeB": False}, both={"transposeA": True, "transposeB": False},
    nz={"nz": True, "k": 40}, nz_plain={"nz": True, "k": 40, "transposeB": False},
    batch={"batch": (3,)}, einsum={"batch": (3,), "matmulType": 1, "hasBias": False},
)  # fmt: skip
def linear(m, k=24, mean=0, batch=(), nz=False, **params):
    x, w = m.normal(*batch, 5, k, mean=mean), m.normal(*batch, 24, k, scale=k**-0.5, mean=mean / k)
    used = w.reshape(*batch, k, 24) if m.fault == "transpose" else w.swapaxes(-1, -2)
    depth = m.unless("tail", k, k - 16)
    y = m.step(x[..., :depth] @ used[..., :depth, :]) * m.unless("scale", 1, 1.05)
    bias = [m.normal(*batch, 24)] if params.get("hasBias", True) else []
    y = y + bias[0][..., None, :] if bias else y
    x = x.swapaxes(-1, -2) if params.get("transposeA") else x
    w = w if params.get("transposeB", True) else w.swapaxes(-1, -2)
    if params.get("matmulType"):
        x, y = x.swapaxes(0, 1), y.swapaxes(0, 1)
    if nz:
        blocks = blocked(m.stored(w), "FRACTAL_NZ")
        w = binfile(blocks.reshape(1, len(blocks), -1, 16), "FRACTAL_NZ")
    return "Linear", params, [x, w, *bias], [y]


@case(
    "scale", "tail",
    plain={}, long={"width": 16384}, gemma={"modelType": 1}, rstd={"rstd": True},
    pre={"kind": 2}, pre_bias={"kind": 2, "hasBias": True}, post={"kind": 3, "epsilon": 0.5},
)  # fmt: skip
def rms_norm(m, width=64, kind=1, **own):
    x, gamma = m.normal(2, 3, width, scale=3), m.normal(width, mean=1, scale=0.2)
    extra = [m.normal(1, width)] * own.get("hasBias", 0) + [m.normal(*x.shape)] * (kind > 1)
    total = x
    for term in extra:
        total = m.step(total + term)
    kept = total[..., : m.unless("tail", width, width * 3 // 4)]
    rstd = 1 / np.sqrt((kept * kept).sum(-1, keepdims=True) / width + own.get("epsilon", 1e-5))
    y = m.step(total * m.step(rstd)) * m.step(gamma + own.get("modelType", 0))
    more = [total] if kind == 2 else [binfile(rstd)] if own.get("rstd") else []
    sections = {name: {"epsilon": 9.0} for name in ("normParam", "preNormParam", "postNormParam")}
    params = {"layerType": kind, **sections, list(sections)[kind - 1]: own}
    return "RmsNorm", params, [x, *extra, gamma], [y * m.unless("scale", 1, 1.1), *more]


@case(
    "scale",
    all_axes={"axis": 0}, last={"beginNormAxis": 2}, long={"width": 16384, "beginNormAxis": 2},
    offset={"mean": 4, "beginNormAxis": 2, "width": 16384},
    two_axes={"axis": 1, "beginNormAxis": 1},
    pre={"kind": 2, "zoomScaleValue": 0.3}, post={"kind": 3},
)  # fmt: skip
def layer_norm(m, width=48, kind=1, axis=2, mean=0, **own):
    x = m.normal(2, 3, width, mean=mean)
    gamma, beta = m.normal(*x.shape[axis:], mean=1, scale=0.2), m.normal(*x.shape[axis:])
    residual, axes = [m.normal(*x.shape)] * (kind > 1), tuple(range(axis, 3))
    total = m.step(x + m.step(residual[0] * own.get("zoomScaleValue", 1))) if residual else x
    centred = m.step(total - m.step(total.mean(axes, keepdims=True)))
    y = m.step(m.step(centred / np.sqrt(total.var(axes, keepdims=True) + 1e-5)) * gamma)
    params = {"layerType": kind, ["normParam", "preNormParam", "postNormParam"][kind - 1]: own}
    y = y * m.unless("scale", 1, 1.1) + beta
    return "LayerNorm", params, [x, *residual, gamma, beta], [y, total][: 1 + (kind == 2)]


@case(
    "halves",
    default={}, halves={"rotaryCoeff": 2}, pairs={"rotaryCoeff": 16},
    by_batch={"rotaryCoeff": 2, "shape": (2, 3, -1, 16)},
)  # fmt: skip
def rope(m, shape=(6, -1), **params):
    cos, sin = (m.done(f(m.rng.uniform(0, 6, (6, 1, 16)))) for f in (np.cos, np.sin))
    inputs = m.normal(6, 4, 16), m.normal(6, 2, 16)

    def rotate(x):
        parts = np.split(x, params.get("rotaryCoeff", 4), -1)
        sign = m.unless("halves", 1, -1)
        turned = [y for a, b in zip(parts[::2], parts[1::2], strict=True) for y in (-b, a)]
        return (m.step(x * cos) + sign * m.step(np.concatenate(turned, -1) * sin)).reshape(shape)

    flat = [x.reshape(shape) for x in inputs]
    return "Rope", params, [*flat, cos[:, 0], sin[:, 0], ints(3, 3)], list(map(rotate, inputs))


ACTIVATIONS = {
    "relu": (1, lambda m, x: np.maximum(x, 0)),
    "gelu": (2, lambda m, x: x / 2 * (1 + m.step(np.tanh(0.7978846 * (x + 0.044715 * x**3))))),
    "gelu_erf": (2, lambda m, x: x / 2 * (1 + m.step(np.vectorize(math.erf)(x / 2**0.5)))),
    "fast_gelu": (3, lambda m, x: x * sigmoid(m, m.step(1.702 * x))),
    "swish": (4, lambda m, x: x * sigmoid(m, m.step(1.5 * x))),
    "log": (5, lambda m, x: np.log(x)),
    "sigmoid": (8, sigmoid),
    "faster_gelu": (9, lambda m, x: x * sigmoid(m, 1.702 * x)),
}


@case("scale", **{name: {"name": name} for name in ACTIVATIONS})
def activation(m, name):
    (kind, function), x = ACTIVATIONS[name], m.normal(40, 100, scale=3)
    x = abs(x) if name == "log" else x
    y = function(m, x).astype("float32") * m.unless("scale", 1, 1.05)
    return "Activation", {"activationType": kind, "scale": 1.5}, [x], [y]


@case("halves", last={}, first={"dim": 0}, gradient={"kind": 7})
def swiglu(m, kind=6, **params):
    x, axis = m.normal(40, 100, scale=2), params.get("dim", -1)
    a, b = np.split(x, 2, axis)[:: m.unless("halves", 1, -1)]
    s, params = sigmoid(m, a), {"activationType": kind, **params}
    if kind == 6:
        return "Activation", params, [x], [m.step(a * s) * b]
    g = m.normal(*a.shape)
    return "Activation", params, [g, x], [np.hstack([g * b * (s + a * s * (1 - s)), g * a * s])]


ELEWISE = {
    2: lambda x: x * 0.3, 3: np.cos, 4: np.sin, 5: np.negative, 20: np.tanh, 8: np.add,
    9: np.multiply, 10: np.divide, 15: np.subtract, 13: np.less, 14: np.greater, 16: np.equal,
    7: np.logical_not, 11: np.logical_and, 12: np.logical_or,
}  # fmt: skip


@case(**{str(kind): {"kind": kind} for kind in ELEWISE})
def elewise(m, kind):
    function = ELEWISE[kind]
    inputs = [m.normal(6, 50, scale=2), m.normal(1, 50, mean=1)][: getattr(function, "nin", 1)]
    y = function(
        *(inputs := [(x > 1).astype("int8") for x in inputs] if kind in (7, 11, 12) else inputs)
    )
    params = {"elewiseType": kind, "mulsParam": {"varAttr": 0.3}}
    return "Elewise", params, inputs, [y.astype("int8") if y.dtype == bool else y]


@case(widen={"code": 0}, to_int={"code": 3})
def cast(m, code):
    x = m.normal(6, 50, scale=20)
    y = x.astype("int32") if code else binfile(x)
    return "Elewise", {"elewiseType": 1, "outTensorType": code}, [x], [y]


@case("scale", last={"axes": [-1]}, joint={"axes": [1, 2]}, long={"axes": [2], "width": 16384})
def softmax(m, axes, width=30):
    x, along = m.normal(2, 3, width, scale=2), tuple(axes)
    terms = m.step(np.exp(m.step(x - x.max(along, keepdims=True)) * m.unless("scale", 1, 1.05)))
    return "Softmax", {"axes": axes}, [x], [terms / m.step(terms.sum(along, keepdims=True))]


@case("tail", total={}, long={"width": 16384})
def reduce_sum(m, width=40):
    x = m.normal(3, 2, width)
    y = np.cumsum(x[..., : m.unless("tail", width, width - 16)], 2)[..., -1]
    return "Reduce", {"reduceType": 3, "axis": [2]}, [x], [y]


@case(max={"kind": 1}, min={"kind": 2})
def reduce(m, kind):
    x = m.normal(3, 20, 5)
    return "Reduce", {"reduceType": kind, "axis": [0, 2]}, [x], [[x.max, x.min][kind - 1]((0, 2))]


@case(rows={}, shared={"axis": 2, "batchDims": 1})
def gather(m, **params):
    x, at = m.normal(4, 3, 7), m.rng.integers(0, 4, (4, 5))
    y = np.stack([x[n][:, at[n]] for n in range(4)]) if params else x[at]
    return "Gather", params, [x, at], [y]


@case("halves", default={}, sizes={"splitDim": -1, "splitNum": 3, "splitSizes": [2, 5, 2]})
def split(m, **params):
    x = m.normal(6, 9)
    parts = np.split(x, [2, 7], 1) if params else np.split(x, 2)
    return "Split", params, [x], parts[:: m.unless("halves", 1, -1)]


@case("halves", default={}, last={"concatDim": -1})
def concat(m, **params):
    parts = [m.normal(4, 6), m.normal(4, 6)]
    y = np.concatenate(parts[:: m.unless("halves", 1, -1)], params.get("concatDim", 0))
    return "Concat", params, parts, [y]


@case()
def slicing(m):
    x = m.normal(5, 6, 7)
    return "Slice", {"offsets": [1, -4, 2], "size": [3, 2, -1]}, [x], [x[1:4, 2:4, 2:]]


@case("transpose")
def transpose(m):
    x = m.normal(4, 4, 4)
    return "Transpose", {"perm": [1, 2, 0]}, [x], [m.unless("transpose", x.transpose(1, 2, 0), x)]


@case()
def where(m):
    condition, x, y = m.rng.integers(0, 3, (5, 8)).astype("int8"), m.normal(5, 8), m.normal(1, 8)
    return "Where", None, [condition, x, y], [np.where(condition, x, y)]


@case()
def nonzero(m):
    x, padded = m.rng.integers(0, 2, (4, 6)), np.zeros((2, 24), "int64")
    padded[:, : x.sum()] = np.nonzero(x)
    return "Nonzero", None, [x], [padded, x.sum(keepdims=True)[0]]


@case(to_nz={"kind": 2}, to_nd={"kind": 1})
def transdata(m, kind):
    x = m.normal(2, 20, 35)
    nz = binfile(blocked(m.stored(x), "FRACTAL_NZ").reshape(2, 3, 32, 16), "FRACTAL_NZ")
    params = {"transdataType": kind, "outCrops": [20, 35] if kind == 1 else [0, 0]}
    return "Transdata", params, *([[x], [nz]] if kind == 2 else [[nz], [x]])


@case("tail", both={}, key_only={"count": 1}, nz={"nz": True})
def reshape_and_cache(m, count=2, nz=False):
    new, slots = [m.normal(4, 2, 16) for _ in range(count)], ints(9, -1, 0, 4)
    before = [m.normal(3, 4, 2, 16) for _ in range(count)]
    after = [cache.copy() for cache in before]
    for cache, tokens in zip(after, new, strict=True):
        for token in m.unless("tail", [0, 2, 3], [0, 2]):
            cache[divmod(slots[token], 4)] = tokens[token]
    if nz:
        before, after = ([x.swapaxes(1, 2) for x in caches] for caches in (before, after))
    return "ReshapeAndCache", None, [*new, *before, slots], after


def attention(m, q, k, v, scale, bias, clamp=np.inf):
    """Head by head, for one sequence of `[positions, heads, head size]`."""
    y, share = np.empty((*q.shape[:2], v.shape[2]), "float32"), q.shape[1] // k.shape[1]
    bias = np.broadcast_to(bias, (q.shape[1], len(q), len(k))).astype("float32")
    for head in range(q.shape[1]):
        own = m.unless("heads", head // share, head % k.shape[1])
        scores = m.step(m.step(q[:, head] @ k[:, own].T) * scale * m.unless("scale", 1, 1.2))
        scores = scores.clip(-clamp, clamp) + bias[head]
        weights = m.step(np.exp(scores - scores.max(1, keepdims=True)))
        y[:, head] = m.step(weights / weights.sum(1, keepdims=True)) @ v[:, own]
    return y


def as_mask(m, hidden):
    return hidden.astype("float32") * (1 if m.dtype == BF16 else -10000)


@case(
    "scale", "heads",
    unmasked={}, unscaled={"scale": None}, masked={"maskType": 1}, alibi={"maskType": 2},
    compressed={"maskType": 3}, slopes={"maskType": 4}, causal={"maskType": 9},
    window={"maskType": 8, "windowSize": 3}, long={"maskType": 9, "lengths": (700,)},
    encoder={"calcType": 1, "maskType": 1, "qScale": 0.5}, decoder={"calcType": 2},
    triu={"maskType": 1, "isTriuMask": 1, "lengths": (150,)},
    prefix={"calcType": 4, "maskType": 3},
)  # fmt: skip
def self_attention(m, scale=0.25, lengths=(9, 20), **params):
    params = {"headNum": 4, "kvHeadNum": 2, "calcType": 3, **params}
    params |= {"qkScale": scale} if scale else {}
    form, kind, most = params["calcType"], params.get("maskType", 0), max(lengths)
    counts = {2: [1, 1], 4: [4, 5]}.get(form, lengths)
    ahead = np.arange(most) - np.arange(most)[:, None]
    slopes = 0.5 ** np.arange(1, 5, dtype="float32")
    hidden = (ahead > 0) | (ahead <= -params.get("windowSize", most)) if kind else ahead > most
    bias = np.where(hidden, -np.inf, 0) + (kind in (2, 4)) * slopes[:, None, None] * ahead
    mask = (
        m.done(bias)
        if kind == 2
        else as_mask(m, hidden if kind == 1 and most < 128 else np.eye(128) < np.tri(128).T)
    )
    qs = [m.normal(n, 4, 16, scale=1 if scale else 0.5) for n in counts]
    ks, vs = ([m.normal(n, 2, 16) for n in lengths] for _ in "kv")
    y = [
        attention(
            m,
            q * params.get("qScale", 1),
            k,
            v,
            scale or 1,
            bias[:, len(k) - len(q) : len(k), : len(k)],
        )
        for q, k, v in zip(qs, ks, vs, strict=True)
    ]
    q, mask = np.concatenate(qs), [mask] * (kind not in (0, 9))
    if form == 3:
        inputs = [q, np.concatenate(ks), np.concatenate(vs), *mask, ints(*lengths)]
        return (
            "SelfAttention",
            params,
            inputs + [binfile(slopes)] * (kind == 4),
            [np.concatenate(y)],
        )
    if form == 4:
        table, caches = paged(m, ks, vs)
        inputs = [q, *caches, table, *mask, ints(*counts), ints(*lengths)]
        return "SelfAttention", params, inputs, [np.concatenate(y)]
    new, caches = [], [m.normal(3, 2, most, 32), m.normal(3, 2, most, 32)]
    for cache, sequences in zip(caches, (ks, vs), strict=True):
        for batch, (x, count) in enumerate(zip(sequences, counts, strict=True)):
            cache[1, batch, : len(x) - count] = x[:-count].reshape(-1, 32)
        new.append(
            np.concatenate([x[-n:].reshape(n, 32) for x, n in zip(sequences, counts, strict=True)])
        )
    inputs = [q.reshape(-1, 64), *new, *caches, *mask, ints(*lengths), ints(*counts), ints(1)]
    return "SelfAttention", params, inputs, [np.concatenate(y).reshape(-1, 64)]


@case(
    "scale", "heads",
    clamp={"clampType": 1, "clampMin": -1.0, "clampMax": 1.0}, logn={"scaleType": 1},
    root={"maskType": 5}, left={"maskType": 6}, latent={"mlaVHeadSize": 8}, bnsd={"inputLayout": 1},
)  # fmt: skip
def prefill(m, **params):
    q, k, v = m.normal(2, 12, 4, 16), m.normal(2, 12, 2, 16), m.normal(2, 12, 2, 16)
    v = k[..., :8] if "mlaVHeadSize" in params else v
    at, slopes, bias, logn = np.arange(12), 0.5 ** np.arange(1, 5, dtype="float32"), 0, 1
    tensors = [q, k] if "mlaVHeadSize" in params else [q, k, v]
    by_head = "inputLayout" in params
    inputs = [x.swapaxes(1, 2) if by_head else np.concatenate(x) for x in tensors] + [ints(12, 12)]
    if "maskType" in params:
        distance = -np.sqrt(abs(at - at[:, None])) if params["maskType"] == 5 else at
        bias = np.where(at > at[:, None], -np.inf, slopes[:, None, None] * distance)
        inputs = [*inputs[:-1], np.zeros((256, 256), "float32"), inputs[-1], binfile(slopes)]
    if "scaleType" in params:
        logn = np.linspace(1, 2, 12, dtype="float32")[:, None]
        inputs.append(binfile(logn[:, 0]))
    clamp = params.get("clampMax", np.inf)
    y = np.stack([attention(m, *x, 0.25 * logn, bias, clamp) for x in zip(q, k, v, strict=True)])
    params = {"headNum": 4, "kvHeadNum": 2, "calcType": 3, "qkScale": 0.25, **params}
    return "SelfAttention", params, inputs, [y.swapaxes(1, 2) if by_head else np.concatenate(y)]


@case(
    "scale", "heads",
    plain={}, nz={"nz": True}, bnsd={"inputLayout": 1}, logn={"scaleType": 1},
    window={"maskType": 7, "windowSize": 4}, all_run={"batchRunStatusEnable": True},
)  # fmt: skip
def filled_cache(m, nz=False, **params):
    q, lengths, logn = m.normal(2, 1, 4, 16), (9, 16), np.float32([1.5, 2])
    caches = [m.normal(3, 2, 16, 2, 16) for _ in "kv"]
    y = []
    for batch, length in enumerate(lengths):
        seen = slice(length - params.get("windowSize", length), length)
        scale = 0.25 * (logn[batch] if "scaleType" in params else 1)
        y.append(attention(m, q[batch], *(x[1, batch, seen] for x in caches), scale, 0))
    if "inputLayout" in params:
        q, y, caches = q.swapaxes(1, 2), np.swapaxes(y, 1, 2), [x.swapaxes(2, 3) for x in caches]
    else:
        q, y = q.reshape(2, 64), np.reshape(y, (2, 64))
        caches = [x.reshape(3, 2, 16, 32) for x in caches]
    caches = [
        binfile(blocked(m.stored(x), "FRACTAL_NZ").reshape(3, 2, 2, 16, 16), "FRACTAL_NZ")
        if nz
        else x
        for x in caches
    ]
    inputs = [q, *caches, ints(*lengths), ints(1, 1), ints(1)]
    inputs += [ints(1, 1)] * ("batchRunStatusEnable" in params)
    inputs += [binfile(logn)] * ("scaleType" in params)
    params = {"headNum": 4, "kvHeadNum": 2, "calcType": 2, "kvcacheCfg": 1, **params}
    return "SelfAttention", {"qkScale": 0.25, **params}, inputs, [y]


def paged(m, ks, vs):
    """Sequences in shuffled blocks of 8. What no sequence uses is NaN."""
    most = -(-max(map(len, ks)) // 8)
    table = m.rng.permutation(len(ks) * most).reshape(-1, most).astype("int32")
    caches = [np.full((table.size, 8, *x[0].shape[1:]), np.nan, "float32") for x in (ks, vs)]
    for cache, sequences in zip(caches, (ks, vs), strict=True):
        for blocks, x in zip(table, sequences, strict=True):
            cache[blocks[np.arange(len(x)) // 8], np.arange(len(x)) % 8] = x
    return table, caches


@case(
    "scale", "heads",
    plain={}, long={"lengths": (16384, 3000)}, masked={"maskType": 1}, alibi={"maskType": 2},
    speculative={"maskType": 3, "calcType": 1},
)  # fmt: skip
def paged_attention(m, lengths=(5, 30, 17), **params):
    kind, counts = params.get("maskType", 0), [2 if "calcType" in params else 1] * len(lengths)
    qs = [m.normal(n, 4, 32) for n in counts]
    ks, vs = ([m.normal(n, 2, size) for n in lengths] for size in (32, 16))
    shape = {2: (len(lengths), 4, 1), 3: (sum(counts),)}.get(kind, (len(lengths), 1))
    hidden = (m.rng.random((*shape, max(lengths))) < 0.3) & (np.arange(max(lengths)) > 0)
    mask = m.normal(*hidden.shape) if kind == 2 else m.done(hidden * -10000.0 * bool(kind))
    biases = np.split(mask, len(lengths)) if kind == 3 else mask
    y = [
        attention(m, q, k, v, 0.18, bias[..., : len(k)])
        for q, k, v, bias in zip(qs, ks, vs, biases, strict=True)
    ]
    table, caches = paged(m, ks, vs)
    inputs = [np.concatenate(qs), *caches, table, ints(*lengths), *[mask] * bool(kind)]
    params = {"headNum": 4, "kvHeadNum": 2, "qkScale": 0.18, **params}
    return "PagedAttention", params, inputs + [ints(*counts)] * (kind == 3), [np.concatenate(y)]


@case("scale", "heads", nz={"layout": "nz"}, bnsd={"layout": "bnsd"}, latent={"mlaVHeadSize": 16})
def paged_caches(m, layout=None, **params):
    q, lengths = m.normal(2, 4, 32), (5, 30)
    ks, vs = ([m.normal(n, 2, 32) for n in lengths] for _ in "kv")
    vs = [k[..., :16] for k in ks] if params else vs
    y = [attention(m, *x, 0.18, 0) for x in zip(q[:, None], ks, vs, strict=True)]
    table, caches = paged(m, ks, vs)
    if layout == "nz":
        caches = [m.stored(x).reshape(-1, 8, 4, 16).swapaxes(1, 2) for x in caches]
        caches = [binfile(x, "FRACTAL_NZ") for x in caches]
    elif layout == "bnsd":
        caches = [x.swapaxes(1, 2) for x in caches]
    inputs = [q, *(caches[:1] if params else caches), table, ints(*lengths)]
    params = {"headNum": 4, "kvHeadNum": 2, "qkScale": 0.18, **params}
    return "PagedAttention", params, inputs, [np.concatenate(y)]
