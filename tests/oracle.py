"""The QNN arithmetic in NumPy, written without looking at how qtvm defines it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def conv2d(data, weight, zero_point, *, strides, padding, dilation, groups, **_):
    top, left, bottom, right = padding
    centred = data.astype("int64") - zero_point.reshape(-1, 1, 1)
    centred = np.pad(centred, [(0, 0), (0, 0), (top, bottom), (left, right)])
    reach = (np.array(weight.shape[2:]) - 1) * dilation + 1
    windows = sliding_window_view(centred, tuple(reach), axis=(2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilation[0], :: dilation[1]]
    windows = windows.reshape(len(data), groups, -1, *windows.shape[2:])
    filters = weight.astype("int64").reshape(groups, -1, *weight.shape[1:])
    sums = np.einsum("ngcyxij,gocij->ngoyx", windows, filters)
    return sums.reshape(len(data), len(weight), *sums.shape[3:])


def dequantize(*operands):
    *pairs, offset = operands
    total = np.float32(0)
    for data, scale in zip(pairs[::2], pairs[1::2], strict=True):
        total = total + data.astype("float32") * np.float32(scale)
    return total + np.float32(offset)


def requantize(*operands, low, high, dtype):
    return np.rint(dequantize(*operands)).clip(low, high).astype(dtype)
