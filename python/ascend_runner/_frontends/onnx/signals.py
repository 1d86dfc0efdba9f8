"""Converters of the Fourier transforms."""

import numpy as np
from onnx import TensorProto

from ... import ops
from ..._arrays import Array
from ..._graph.value import Value
from ..._native import Error
from ...ops.selection import positions
from ...ops.shapes import axis_index, length_of
from .. import host
from ..values import contents, fixed_lengths, number
from .converters import converts, dtype_of


def _transformed(x: Value, axis: int, length: int, inverse: int, onesided: int) -> Value:
    y: Value = host.FOURIER(
        x, axis=axis, length=length, is_inverse=bool(inverse), is_onesided=bool(onesided)
    )
    return y


@converts("DFT")
def _dft(
    x: Value,
    length: Value | None = None,
    given: Value | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    axis = contents(given, "an axis").item() if given is not None else axis if opset < 20 else -2
    count = 0 if length is None else contents(length, "a length").item()
    if (axis := axis_index(axis, x.ndim)) == x.ndim - 1 or (length is not None and count < 1):
        raise Error("expected an axis before the last, and a length above 0")
    return _transformed(x, axis, count, inverse, onesided)


@converts("STFT")
def _stft(
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = signal[..., None] if signal.ndim == 2 else signal
    if window is not None:
        (size,) = fixed_lengths(window)
    elif length is not None:
        size = contents(length, "a frame's length").item()
    else:
        raise Error("expected a window or a frame's length")
    starts = positions(signal.graph, (length_of(signal, 1) - size) // number(step) + 1) * number(
        step
    )
    frames = ops.take(signal, starts[:, None] + np.arange(size), 1)
    return _transformed(frames if window is None else frames * window[:, None], 2, 0, 0, onesided)


@converts("MelWeightMatrix")
def _mel_weights(*given: Value, output_datatype: int = TensorProto.FLOAT) -> Array:
    bins, length, rate, low, high = (contents(x, "a setting").item() for x in given)
    first, last = (2595 * np.log10(1 + hertz / 700) for hertz in (low, high))
    mels = first + np.arange(bins + 2) * (last - first) / (bins + 2)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // rate
    left, centre, right, at = (
        edges[:-2],
        edges[1:-1],
        edges[2:],
        np.arange(length // 2 + 1)[:, None],
    )
    rising, falling = (
        (at - left) / np.maximum(centre - left, 1),
        (right - at) / np.maximum(right - centre, 1),
    )
    weights: Array = np.where(at == centre, 1, np.where(at < centre, rising, falling).clip(0))
    return weights.astype(dtype_of(output_datatype))
