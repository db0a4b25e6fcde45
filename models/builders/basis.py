"""Express a basis as a function of the `x` container, so that it follows new inputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph.op import Op

from conjmc.models.inputs.arrays import as_complete, as_scalar, require_counts
from conjmc.numerics.arrays import Array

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


def legendre(x: Array, n_terms: int) -> tuple[Basis, Array]:
    """Return Legendre polynomials of mean square one over the range of `x`.

    Also returns their coefficients on ``1, x, x**2, ...``, a column for each.
    """
    low, high = (x.min(), x.max()) if n_terms > 1 else (np.float64(-1), np.float64(1))
    if low == high:  # its size is then the only unit that `x` has
        low, high = low - (abs(low) or 1), high + (abs(high) or 1)
    norms = np.sqrt(2 * np.arange(n_terms) + 1.0)

    def basis(x: pt.TensorVariable) -> pt.TensorVariable:
        unit = (x - (low + high) / 2) / ((high - low) / 2)
        terms = [pt.ones_like(unit), unit]
        for k in np.arange(1.0, n_terms - 1):  # Bonnet's recursion
            terms.append(((2 * k + 1) * unit * terms[-1] - k * terms[-2]) / (k + 1))
        return pt.stack(terms[:n_terms], axis=1) * norms

    coefficients = np.zeros((n_terms, n_terms))
    for k, norm in enumerate(norms):
        term = np.polynomial.Legendre.basis(k, domain=(low, high))
        powers = term.convert(kind=np.polynomial.Polynomial).coef
        coefficients[: len(powers), k] = norm * powers
    return basis, coefficients


def term_units(basis: Basis, x_data: pt.TensorVariable, values: Array) -> Array:
    """Return the root mean square of each term that scales with `x`, as a power does, else 1.

    The rest, such as bumps and waves, have no units. One that is small on the data must stay so.
    """
    halved = np.zeros_like(values)
    with suppress(Exception), np.errstate(all="ignore"):  # the basis may refuse other inputs
        halved = design_matrix(basis, pytensor.shared(x_data.get_value() / 2))[1]
    sizes, halved_sizes = (np.sqrt(np.mean(v**2, axis=0)) for v in (values, halved))
    proportional = np.isclose(values * halved_sizes, halved * sizes, rtol=1e-9, atol=0).all(axis=0)
    # On one value of `x` everything is proportional.
    varies = np.ptp(values, axis=0) > 0
    return np.where(proportional & varies & (halved_sizes > 0) & (halved_sizes != sizes), sizes, 1)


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
