"""Passes over a table in single precision, as Numba kernels that know no model.

NumPy would make a dozen trips through memory for each. These work on strips of rows that stay in a
core's first cache, and release the interpreter's lock. They are compiled once and kept on disk.

Each kernel adds to `logp` and `gradient`. If `by_row`, those are (chains, n) and (chains, K, n);
if not, they are (chains, items) and (chains, predictors, M). An empty `logp` is not computed.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np

from conjmc.numerics.arrays import Array

LINEAR, PRODUCT, EXP, SOFTPLUS, SIGMOID = range(5)  # the operations of a formula
_STRIP = 512
_MAX_LOGIT = 60  # beyond it, a sum of odds may overflow

_F = np.float32
_ZERO, _ONE, _HALF = _F(0), _F(1), _F(0.5)
_LOG_2, _LOG2_E = _F(math.log(2)), _F(1 / math.log(2))
_P1, _P2, _P3, _P4, _P5, _P6 = (_F(math.log(2) ** k / math.factorial(k)) for k in range(1, 7))
_ROOT_HALF_BITS = int(np.array(math.sqrt(0.5), _F).view(np.int32))


def _kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Sums may be reordered, but NaN and infinity keep their meaning."""
    fastmath = {"arcp", "contract", "nsz", "reassoc"}
    compiled = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath=fastmath)(function)
    return cast(Function, compiled)


@_kernel
def _exp(x: Any) -> Any:
    """To 7 digits between 2**-80 and 2**120. The C library's would not be vectorised."""
    power = min(max(x * _LOG2_E, _F(-80)), _F(120))
    whole = np.floor(power + _HALF)
    f = power - whole
    series = _ONE + f * (_P1 + f * (_P2 + f * (_P3 + f * (_P4 + f * (_P5 + f * _P6)))))
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)


@_kernel
def _log(x: Any) -> Any:
    """Of a positive, finite number, by the series of artanh."""
    bits = np.float32(x).view(np.int32)
    power = np.int32(np.int32(bits - _ROOT_HALF_BITS) >> 23)
    mantissa = np.int32(bits - (power << 23)).view(np.float32)
    s = (mantissa - _ONE) / (mantissa + _ONE)
    t = s * s
    return _F(power) * _LOG_2 + s * (_F(2) + t * (_F(2 / 3) + t * (_F(2 / 5) + t * _F(2 / 7))))


@_kernel
def _log1p(x: Any) -> Any:
    """Between 0 and 1. A small result keeps its digits, as a large dispersion may multiply it."""
    s = x / (_F(2) + x)
    t = s * s
    tail = _F(2 / 7) + t * (_F(2 / 9) + t * (_F(2 / 11) + t * _F(2 / 13)))
    return s * (_F(2) + t * (_F(2 / 3) + t * (_F(2 / 5) + t * tail)))


@_kernel
def _load(strip: Array, design: Array, start: int, size: int) -> None:
    """The strip has spare rows of zeros, so that four scores can be taken at a time."""
    for m in range(len(design)):
        source, target = design[m, start:], strip[m]
        for i in range(size):
            target[i] = source[i]


@_kernel
def _four(slopes: Array, m: int, most: int) -> Any:
    return (
        slopes[m],
        slopes[m + 1] if m + 1 < most else _ZERO,
        slopes[m + 2] if m + 2 < most else _ZERO,
        slopes[m + 3] if m + 3 < most else _ZERO,
    )


@_kernel
def _predict(out: Array, slopes: Array, strip: Array, size: int) -> None:
    a, b, c, d = _four(slopes, 0, len(slopes))
    for i in range(size):
        out[i] = a * strip[0, i] + b * strip[1, i] + c * strip[2, i] + d * strip[3, i]
    for m in range(4, len(slopes), 4):
        a, b, c, d = _four(slopes, m, len(slopes))
        for i in range(size):
            out[i] += (
                a * strip[m, i] + b * strip[m + 1, i] + c * strip[m + 2, i] + d * strip[m + 3, i]
            )


@_kernel
def _add_to_rows(gradient: Array, values: Array, slopes: Array, start: int, size: int) -> None:
    for k in range(len(gradient)):
        slope, target = slopes[k], gradient[k, start:]
        for i in range(size):
            target[i] += slope * values[i]


@_kernel
def _add_to_loadings(gradient: Array, values: Array, strip: Array, size: int) -> None:
    for m in range(0, len(gradient), 4):
        a = b = c = d = _ZERO
        for i in range(size):
            a += values[i] * strip[m, i]
            b += values[i] * strip[m + 1, i]
            c += values[i] * strip[m + 2, i]
            d += values[i] * strip[m + 3, i]
        for j in range(min(4, len(gradient) - m)):
            gradient[m + j] += (a, b, c, d)[j]


@_kernel
def _sum(values: Array, size: int) -> Any:
    total = _ZERO
    for i in range(size):
        total += values[i]
    return total


@_kernel
def _add_logp(logp: Array, values: Array, by_row: bool, item: int, start: int, size: int) -> None:
    if by_row:
        target = logp[start:]
        for i in range(size):
            target[i] += values[i]
    else:
        logp[item] += _sum(values, size)


@_kernel
def softmax_pass(
    slopes: Array,
    design: Array,
    by_row: bool,
    logp: Array,
    gradient: Array,
    places: Array,
    counts: Array,
    totals: Array,
) -> None:
    """`places` (items, levels) has each item's predictors, and then -1."""
    rows, with_logp = design.shape[2], logp.size > 0
    strip = np.zeros((design.shape[1] + 3, _STRIP), _F)
    odds, sums, terms = (
        np.empty((places.shape[1], _STRIP), _F),
        np.empty(_STRIP, _F),
        np.empty(_STRIP, _F),
    )
    for chain in range(len(design)):
        for start in range(0, rows, _STRIP):
            size = min(_STRIP, rows - start)
            _load(strip, design[chain], start, size)
            for item in range(len(places)):
                trials, levels, large = totals[item, start:], 0, np.int32(0)
                while levels < places.shape[1] and places[item, levels] >= 0:
                    levels += 1
                for i in range(size):
                    sums[i], terms[i] = _ONE, _ZERO
                for level in range(levels):
                    own, seen = odds[level], counts[places[item, level], start:]
                    _predict(own, slopes[chain, places[item, level]], strip, size)
                    for i in range(size):
                        large = np.int32(large | (own[i] > _F(_MAX_LOGIT)))
                        terms[i] += own[i] * seen[i]
                        own[i] = _exp(own[i])
                        sums[i] += own[i]
                if large:  # again, with each row's largest logit taken off
                    for level in range(levels):
                        _predict(odds[level], slopes[chain, places[item, level]], strip, size)
                    for i in range(size):
                        top = _ZERO
                        for level in range(levels):
                            top = max(top, odds[level, i])
                        sums[i] = _exp(-top)
                        terms[i] -= top * trials[i]
                        for level in range(levels):
                            odds[level, i] = _exp(odds[level, i] - top)
                            sums[i] += odds[level, i]
                if with_logp:
                    for i in range(size):
                        terms[i] -= trials[i] * _log(sums[i])
                    _add_logp(logp[chain], terms, by_row, item, start, size)
                for i in range(size):
                    sums[i] = trials[i] / sums[i]
                for level in range(levels):
                    place = places[item, level]
                    own, seen = odds[level], counts[place, start:]
                    for i in range(size):
                        own[i] = seen[i] - own[i] * sums[i]
                    if by_row:
                        _add_to_rows(gradient[chain], own, slopes[chain, place], start, size)
                    else:
                        _add_to_loadings(gradient[chain, place], own, strip, size)


@_kernel
def _run(values: Array, steps: Array, numbers: Array, size: int) -> None:
    """Each step has an operation and its operands. Its result is the next row of `values`."""
    first = len(values) - len(steps)
    for step in range(len(steps)):
        operation, out = steps[step, 0], values[first + step]
        x, y = values[steps[step, 1]], values[steps[step, 2]]
        if operation == LINEAR:
            a, b, c = numbers[step, 0], numbers[step, 1], numbers[step, 2]
            for i in range(size):
                out[i] = a * x[i] + b * y[i] + c
        elif operation == PRODUCT:
            for i in range(size):
                out[i] = x[i] * y[i]
        elif operation == EXP:
            for i in range(size):
                out[i] = _exp(x[i])
        elif operation == SOFTPLUS:
            for i in range(size):
                out[i] = max(x[i], _ZERO) + _log1p(_exp(-abs(x[i])))
        else:
            for i in range(size):
                out[i] = _ONE / (_ONE + _exp(-x[i]))


@_kernel
def formula_pass(
    slopes: Array,
    design: Array,
    by_row: bool,
    logp: Array,
    gradient: Array,
    auxiliary: Array,
    by_auxiliary: Array,
    slots: Array,
    is_uniform: Array,
    constants: Array,
    seen: Array,
    steps: Array,
    numbers: Array,
    outputs: Array,
) -> None:
    """The formula's arguments are the predictor, the parameters that `slots` name, and `constants`.

    Its `outputs` are its slope, any log density, and its slopes in any auxiliary parameters. An
    argument that `is_uniform` has one slot in all of an item's rows.
    """
    rows, with_logp = design.shape[2], logp.size > 0
    strip = np.zeros((design.shape[1] + 3, _STRIP), _F)
    values = np.empty((1 + len(slots) + len(constants) + len(steps), _STRIP), _F)
    weighted = np.empty(_STRIP, _F)
    for chain in range(len(design)):
        known, sums = auxiliary[chain], by_auxiliary[chain]
        for start in range(0, rows, _STRIP):
            size = min(_STRIP, rows - start)
            _load(strip, design[chain], start, size)
            for item in range(len(seen)):
                own, weights = values[0], seen[item, start:]
                _predict(own, slopes[chain, item], strip, size)
                for i in range(size):
                    own[i] *= weights[i]  # so that a gap cannot overflow
                for index in range(len(slots)):
                    own, which = values[1 + index], slots[index, item, start:]
                    if is_uniform[index]:
                        value = known[which[0]]
                        for i in range(size):
                            own[i] = value
                    else:
                        for i in range(size):
                            own[i] = known[which[i]]
                for index in range(len(constants)):
                    own, source = values[1 + len(slots) + index], constants[index, item, start:]
                    for i in range(size):
                        own[i] = source[i]
                _run(values, steps, numbers, size)
                for output in range(len(outputs)):
                    own, index = values[outputs[output]], output - 1 - with_logp
                    for i in range(size):
                        weighted[i] = own[i] * weights[i]
                    if output == 0 and by_row:
                        _add_to_rows(gradient[chain], weighted, slopes[chain, item], start, size)
                    elif output == 0:
                        _add_to_loadings(gradient[chain, item], weighted, strip, size)
                    elif index < 0:
                        _add_logp(logp[chain], weighted, by_row, item, start, size)
                    elif is_uniform[index]:
                        sums[slots[index, item, 0]] += _sum(weighted, size)
                    else:
                        which = slots[index, item, start:]
                        for i in range(size):
                            sums[which[i]] += weighted[i]
