"""Fourier transforms and the mel scale."""

import numpy as np

from opstep.runtime.ops.registry import kernel
from opstep.runtime.primitives.arrays import arange, astype, dtype_of, full, namespace, normal_axis, scalar
from opstep.runtime.values.device import Array, HostArray
from opstep.runtime.values.dtypes import onnx_dtype


def _transform(x: Array, length: int | None, axis: int, inverse: int, onesided: int) -> Array:
    """The last axis of both `x` and the result holds a real part, or a real and an imaginary part."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError("the last dimension must be 1 for a real signal or 2 for a complex one")
    axis = normal_axis(axis, x.ndim)
    if axis == x.ndim - 1:
        raise ValueError("the axis must not be the last one, which holds the parts of a complex number")
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise ValueError(f"a one-sided {'inverse needs a complex' if inverse else 'transform needs a real'} input")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    if length < 1:
        raise ValueError(f"the transform's length must be positive, not {length}")
    xp, dtype = namespace(x), dtype_of(x)
    if 0 in x.shape:
        shape = [*x.shape[:-1], 1 if onesided and inverse else 2]
        shape[axis] = length // 2 + 1 if onesided and not inverse else length
        return full(x, shape, 0)
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    if onesided and inverse:
        return astype(xp.fft.irfft(signal, n=length, axis=axis), dtype)[..., None]
    y = (xp.fft.rfft if onesided else xp.fft.ifft if inverse else xp.fft.fft)(signal, n=length, axis=axis)
    return astype(xp.stack([xp.real(y), xp.imag(y)], axis=-1), dtype)


def _count(value: HostArray | None, name: str) -> int | None:
    return None if value is None else int(scalar(value, name))


@kernel("DFT", since=17, host_inputs=("dft_length",))
def dft_17(
    x: Array, dft_length: HostArray | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    return _transform(x, _count(dft_length, "dft_length"), axis, inverse, onesided)


@kernel("DFT", since=20, host_inputs=("dft_length", "axis"))
def dft(
    x: Array, dft_length: HostArray | None = None, axis: HostArray | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    along = -2 if axis is None else int(scalar(axis, "axis"))
    return _transform(x, _count(dft_length, "dft_length"), along, inverse, onesided)


@kernel("STFT", since=17, host_inputs=("frame_step", "frame_length"))
def stft(
    signal: Array,
    frame_step: HostArray,
    window: Array | None = None,
    frame_length: HostArray | None = None,
    *,
    onesided: int = 1,
) -> Array:
    if signal.ndim == 2:
        signal = signal[..., None]  # torch's exporter leaves the last axis out.
    if signal.ndim != 3:
        raise ValueError("the signal must have rank 3")
    step, length = int(scalar(frame_step, "frame_step")), _count(frame_length, "frame_length")
    if length is None:
        length = signal.shape[1] if window is None else window.shape[0]
    if window is not None and tuple(window.shape) != (length,):
        raise ValueError(f"the window must have the frame's length, {length}")
    if step < 1 or not 0 < length <= signal.shape[1]:
        raise ValueError(f"frames of {length} with a step of {step} do not fit a signal of {signal.shape[1]}")
    starts = arange(signal, (signal.shape[1] - length) // step + 1) * step
    frames = signal[:, starts[:, None] + arange(signal, length)]
    return _transform(frames if window is None else frames * window[:, None], length, 2, 0, onesided)


@kernel("MelWeightMatrix", since=17, raw=True, host_only=True)
def mel_weight_matrix(
    bands: HostArray,
    dft_length: HostArray,
    sample_rate: HostArray,
    lower_hertz: HostArray,
    upper_hertz: HostArray,
    *,
    output_datatype: int = 1,
) -> HostArray:
    count, length, rate = bands.item(), dft_length.item(), sample_rate.item()
    low, high = 2595 * np.log10(1 + np.array([lower_hertz.item(), upper_hertz.item()], np.float64) / 700)
    # The standard's bands stop one step short of the upper edge, and their corners are whole bins.
    hertz = 700 * (10 ** (np.linspace(low, high, count + 2, endpoint=False) / 2595) - 1)
    corners = np.floor((length + 1) * hertz / rate)
    bins = np.arange(length // 2 + 1)[:, None]
    if not (corners[0] >= 0 and corners[0] <= corners[-1] < len(bins)):
        raise ValueError("the edges must be in order, between 0 and half the sample rate")
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, slopes.clip(0)).astype(onnx_dtype(output_datatype))
