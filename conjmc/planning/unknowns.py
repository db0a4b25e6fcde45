"""Numbers the unknowns of the Gaussian variables, and solves each connected group of them."""

import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np
import scipy

from conjmc import sparse
from conjmc.arrays import Array, Shape
from conjmc.errors import Refused, quoted
from conjmc.forms.affine import Affine
from conjmc.gaussian import block
from conjmc.gaussian.cholesky import MAX_DENSE, TooLarge
from conjmc.gaussian.rows import Rows
from conjmc.graph.model import Variable
from conjmc.planning.closed_form import GaussianGroup
from conjmc.planning.slots import Slots


class Unknowns:
    def __init__(self, variables: Mapping[str, Variable]) -> None:
        self._variables = variables
        self._forms: dict[str, Affine] = {}
        self._columns: dict[str, Array] = {}
        self._log_jacobians: dict[str, float] = {}
        self._terms: list[tuple[frozenset[str], Rows]] = []
        self._count = 0

    def declare(self, name: str, shape: Shape, zero_sum_axes: int) -> Affine:
        """Give a variable its unknowns, and return its form.

        Along a zero-sum axis the elements are differences of unknowns, which keeps them sparse.
        """
        batch, lengths = shape[: len(shape) - zero_sum_axes], shape[len(shape) - zero_sum_axes :]
        eye = scipy.sparse.eye_array
        steps = [eye(n, n - 1) - eye(n, n - 1, k=-1) if n > 1 else eye(n, 0) for n in lengths]
        kron = functools.partial(scipy.sparse.kron, format="csr")
        basis = functools.reduce(kron, steps, sparse.diagonal(np.ones(math.prod(batch))))
        basis.eliminate_zeros()
        size, start = basis.shape[1], self._count
        self._count += size
        self._columns[name] = np.arange(start, self._count)
        # Each run of differences has a Gram determinant equal to its length.
        self._log_jacobians[name] = sum(size / (n - 1) * np.log(n) / 2 for n in lengths if n > 1)
        parts = basis.data, basis.indices + start, basis.indptr
        matrix = scipy.sparse.csr_array(parts, shape=(basis.shape[0], self._count))
        self._forms[name] = Affine.of_rows(frozenset([name]), np.zeros(()), matrix, shape)
        return self._forms[name]

    def add(self, names: frozenset[str], rows: Rows) -> None:
        self._terms.append((names, rows))

    def eliminate(self, slots: Slots) -> list[GaussianGroup]:
        """Integrate each group out, leaving a message for the precisions it scales with."""
        groups = []
        for names, terms in self._connected():
            columns = np.concatenate([self._columns[name] for name in names])
            if not len(columns):
                for rows in terms:
                    slots.add_residuals(rows.noise.whiten(rows.target))
                continue
            solved = self._solve(names, terms, columns, slots)
            log_jacobian = sum(self._log_jacobians[name] for name in names)
            slots.add_residuals(solved.residuals)
            slots.add(solved.slot, solved.slot.shape, log=-0.5)
            slots.add_constant(solved.log_volume + log_jacobian)
            groups.append(GaussianGroup({n: self._forms[n] for n in names}, solved, log_jacobian))
        return groups

    def _connected(self) -> Iterator[tuple[list[str], list[Rows]]]:
        linked = {name: {name} for name in self._forms}
        for names, _ in self._terms:
            largest, *others = sorted((linked[name] for name in names), key=len, reverse=True)
            for name in set().union(*(other for other in others if other is not largest)):
                largest.add(name)
                linked[name] = largest
        groups: dict[int, tuple[list[str], list[Rows]]] = {}
        for name in self._forms:
            groups.setdefault(id(linked[name]), ([], []))[0].append(name)
        for names, rows in self._terms:
            groups[id(linked[min(names)])][1].append(rows)
        yield from groups.values()

    def _solve(
        self, names: list[str], terms: list[Rows], columns: Array, slots: Slots
    ) -> block.Block:
        try:
            if not terms:
                raise block.Singular(columns)
            return block.solve(terms, columns)
        except block.MixedScales:
            scales = {name for rows in terms for name in slots.owners(rows.noise.slot)}
            raise Refused(
                {*names, *scales},
                f"The Normal terms of {quoted(names)} do not all scale with "
                f"{quoted(scales)} in the same way",
                f"For a closed form, make the prior precision of {quoted(names)} a multiple of "
                "the data's.",
            ) from None
        except TooLarge:
            raise Refused(
                names,
                f"More than {MAX_DENSE:,} elements of {quoted(names)} all depend on each other, "
                "which is too many to factor",
            ) from None
        except (block.Singular, np.linalg.LinAlgError) as error:
            loose = error.columns if isinstance(error, block.Singular) else columns[:0]
            involved = [name for name in names if np.isin(self._columns[name], loose).any()]
            if involved and all(self._variables[name].kind == "Flat" for name in involved):
                raise ValueError(
                    f"the posterior of {quoted(involved)} is improper: the prior is Flat, and the "
                    "data does not determine every element"
                ) from None
            raise Refused(
                names,
                f"The posterior of {quoted(names)} is too ill-conditioned to solve",
                "Narrow the widest priors, or drop predictors that repeat others.",
            ) from None
