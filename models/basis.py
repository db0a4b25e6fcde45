"""Express a basis as a function of the `x` container, so that it follows new inputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.op import Op

from conjmc.models.inputs import Array, as_complete, as_scalar, require_counts

type Basis = Callable[[Any], Any]


class NumPyBasis(Op):  # type: ignore[misc]
    """Apply a NumPy function that maps each row of `x` to one row of a design matrix.

    Unlike ``pytensor.wrap_py``, it can be pickled, which sampling in parallel needs.
    """

    __props__ = ("basis",)

    def __init__(self, basis: Basis, input_type: pt.TensorType) -> None:
        self.basis = basis
        self.itypes = [input_type]
        self.otypes = [pt.dmatrix]

    def perform(self, node: Any, inputs: list[Array], outputs: list[list[Array]]) -> None:
        # Copies on both sides: PyTensor must own its buffers, whatever the function does.
        outputs[0][0] = np.array(self.basis(inputs[0].copy()), dtype=float)


def polynomial(degree: int | None) -> Basis:
    """Return the basis ``1, x, ..., x**degree``."""
    if degree is None:
        raise ValueError("Pass `degree`, or a `basis`.")
    powers = np.arange(float(require_counts("degree", as_scalar("degree", degree))) + 1)
    return lambda x: x[:, None] ** powers


def design_matrix(basis: Basis, x_data: pt.TensorVariable) -> tuple[pt.TensorVariable, Array]:
    """Return ``basis(x)`` as an expression of the container, and its present value."""
    if not callable(basis):
        raise ValueError("`basis` must be a function from `x` to a matrix of rows by terms.")
    x = x_data.get_value()
    design = None
    # NumPy code fails on a tensor in arbitrary ways; a real fault recurs on the array below.
    with suppress(Exception):
        design = basis(x_data)
    if isinstance(design, pt.TensorVariable):
        # The Python linker interprets the graph, so nothing is compiled.
        interpret = pytensor.function([], design, mode=Mode(linker="py", optimizer=None))
        return design, _checked(interpret(), len(x))

    values = _checked(basis(x.copy()), len(x))
    _require_rowwise(basis, x, values)
    return NumPyBasis(basis, x_data.type)(x_data), values


def _checked(design: Any, n_rows: int) -> Array:
    values = as_complete("basis(x)", design)
    if values.ndim != 2 or len(values) != n_rows or values.shape[1] == 0:
        raise ValueError(f"`basis(x)` must have shape ({n_rows}, terms), not {values.shape}.")
    return values


def _require_rowwise(basis: Basis, x: Array, values: Array) -> None:
    """Refuse a function that mixes rows, since the graph cannot show that it does."""
    if len(x) < 2:
        return
    tolerance = 1e-9 * np.abs(values).max(axis=0)
    for part, expected in zip(np.array_split(x.copy(), 2), np.array_split(values, 2), strict=True):
        found = np.asarray(basis(part), dtype=float)
        if found.shape != expected.shape or not (np.abs(found - expected) <= tolerance).all():
            raise ValueError(
                "`basis` must treat each row of `x` on its own, or new inputs would get another "
                "basis. Compute knots, centres and scales once, outside the function."
            )
