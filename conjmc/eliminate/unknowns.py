"""Numbers the unknowns of the Gaussian variables, and solves each connected group of them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import scipy

from conjmc.eliminate.groups import FixedGroup, VaryingGroup, keyed_rows
from conjmc.eliminate.slots import Slots
from conjmc.errors import ImproperError, Kind, Refused, quoted
from conjmc.forms.affine import Affine
from conjmc.gaussian import block
from conjmc.gaussian.cholesky import TooLarge
from conjmc.gaussian.rows import Rows
from conjmc.gaussian.subtrees import subtree_basis
from conjmc.gaussian.varying import VaryingBlock
from conjmc.graph.model import Variable
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, Sparse
from conjmc.numerics.linking import connected


class Unknowns:
    """The unknowns of the Gaussian variables, and the terms that bear on them.

    `islands` has the number of unconnected parts of each ICAR's map, if there are several. Such a
    prior is flat in the levels of the parts, but for their sum.
    """

    def __init__(self, variables: Mapping[str, Variable], slots: Slots) -> None:
        self._variables, self._slots = variables, slots
        self._forms: dict[str, Affine] = {}
        self._columns: dict[str, Array] = {}
        self._log_jacobians: dict[str, float] = {}
        self.islands: dict[str, int] = {}
        self._terms: list[tuple[frozenset[str], Rows]] = []

    def declare(
        self, name: str, shape: Shape, zero_sum_axes: int, neighbours: Sparse | None = None
    ) -> Affine:
        """Give a variable its unknowns, and return its form.

        Along a zero-sum axis the elements are differences of unknowns, which keeps them sparse.
        So are those of an ICAR, which has `neighbours`.
        """
        batch, lengths = shape[: len(shape) - zero_sum_axes], shape[len(shape) - zero_sum_axes :]
        eye = scipy.sparse.eye_array
        steps = [eye(n, n - 1) - eye(n, n - 1, k=-1) if n > 1 else eye(n, 0) for n in lengths]
        kron = functools.partial(scipy.sparse.kron, format="csr")
        basis = functools.reduce(kron, steps, sparse.diagonal(np.ones(math.prod(batch))))
        if neighbours is not None:
            basis = subtree_basis(neighbours)
            if (parts := scipy.sparse.csgraph.connected_components(neighbours)[0]) > 1:
                self.islands[name] = parts
        basis.eliminate_zeros()
        size, start = basis.shape[1], len(self._slots.columns)
        self._columns[name] = self._slots.columns.new_unknowns(size)
        # Each run of differences has a Gram determinant equal to its length.
        self._log_jacobians[name] = sum(size / (n - 1) * np.log(n) / 2 for n in lengths if n > 1)
        parts = basis.data, basis.indices + start, basis.indptr
        matrix = scipy.sparse.csr_array(parts, shape=(basis.shape[0], start + size))
        self._forms[name] = Affine.of_rows(frozenset([name]), np.zeros(()), matrix, shape)
        return self._forms[name]

    def among(self, names: frozenset[str]) -> frozenset[str]:
        return frozenset(name for name in names if name in self._forms)

    def add(self, names: frozenset[str], rows: Rows) -> None:
        for name in sorted(names & self.islands.keys()):
            self._require_unscaled(name, rows)
        self._terms.append((names, rows))

    def white_rows(self) -> tuple[Sparse, float]:
        """All the terms as rows with unit noise, and the log Jacobian of the unknowns."""
        return self._white([rows for _, rows in self._terms]), sum(self._log_jacobians.values())

    def eliminate(
        self, reference: Callable[[], Array]
    ) -> tuple[list[FixedGroup], list[VaryingGroup]]:
        """Integrate each group out. `reference` gives g at one valid value of the remainder.

        A fixed group leaves a message for the precisions that it scales with.
        """
        slots, fixed, varying = self._slots, [], []
        for names, terms in self._connected():
            columns = np.concatenate([self._columns[name] for name in names])
            forms = {name: self._forms[name] for name in names}
            log_jacobian = sum(self._log_jacobians[name] for name in names)
            slots.add_constant(log_jacobian)
            with self._explaining(names, terms):
                if not terms and len(columns):
                    raise block.Singular(columns)
                if any(map(self._varies, terms)):
                    rows = keyed_rows(self._white(terms), slots.columns, columns)
                    try:
                        expanded = VaryingBlock(rows, reference())
                    except block.Singular as singular:
                        raise block.Singular(columns[singular.columns]) from None
                    varying.append(VaryingGroup(forms, columns, log_jacobian, expanded))
                elif len(columns):
                    solved = block.solve(terms, columns)
                    slots.add_residuals(solved.residuals)
                    slots.add(solved.slot, solved.slot.shape, log=-0.5)
                    slots.add_constant(solved.log_volume)
                    fixed.append(FixedGroup(forms, solved.columns.ravel(), log_jacobian, solved))
                else:
                    for term in terms:
                        slots.add_residuals(term.noise.whiten(term.target))
        return fixed, varying

    def _require_unscaled(self, name: str, rows: Rows) -> None:
        """Each flat direction of a field that is scaled by s puts a factor 1 / s in the density."""
        columns, used = self._slots.columns, rows.matrix.indices
        if np.isin(columns.unknown[used[columns.key[used] != 0]], self._columns[name]).any():
            raise Refused(
                [name],
                f"`{name}` (ICAR) is multiplied by an unknown, and its map has "
                f"{self.islands[name]:,} unconnected parts, so the posterior may be improper. Link "
                "the parts in `W`, or give each its own ICAR",
                kind=Kind.IMPROPER,
            )

    def _varies(self, rows: Rows) -> bool:
        return not self._slots.columns.is_fixed(rows.matrix.indices) or bool(rows.noise.key.any())

    def _white(self, terms: list[Rows]) -> Sparse:
        """The terms as one set of rows with unit noise."""
        if any(rows.noise.slot.any() for rows in terms):
            raise block.MixedScales
        columns, parts = self._slots.columns, []
        one = columns.of_keys(np.zeros(1, dtype=int))
        for rows in terms:
            target = sparse.from_rows(rows.target.reshape(-1, 1), one, len(columns))
            residuals = sparse.widen(rows.matrix, len(columns)) - target
            white = sparse.product(rows.noise.whitening_matrix(), residuals)
            root = columns.tape.power(rows.noise.key, 0.5)
            if root.size > 1:
                root = np.repeat(root, rows.target.shape[1])[sparse.entry_rows(white)]
            scaled = columns.times(white.indices, root)
            parts.append(sparse.with_columns(white, scaled, len(columns)))
        return sparse.stack(parts or [scipy.sparse.csr_array((0, 0))])

    def _connected(self) -> Iterator[tuple[list[str], list[Rows]]]:
        place = {name: i for i, name in enumerate(self._forms)}
        sets = connected([*({name} for name in self._forms), *(names for names, _ in self._terms)])
        number = {name: i for i, names in enumerate(sets) for name in names}
        terms: list[list[Rows]] = [[] for _ in sets]
        for involved, rows in self._terms:
            terms[number[min(involved)]].append(rows)
        return zip((sorted(names, key=place.__getitem__) for names in sets), terms, strict=True)

    @contextlib.contextmanager
    def _explaining(self, names: list[str], terms: list[Rows]) -> Iterator[None]:
        try:
            yield
        except block.MixedScales:
            scales = {name for rows in terms for name in self._slots.owners(rows.noise.slot)}
            raise Refused(
                {*names, *scales},
                f"The Normal terms of {quoted(names)} do not all scale with "
                f"{quoted(scales)} in the same way",
            ) from None
        except TooLarge as error:
            reason = f"Integrating out {quoted(names)} {error}"
            raise Refused(names, reason, kind=Kind.TOO_EXPENSIVE) from None
        except (block.Singular, np.linalg.LinAlgError) as error:
            loose = error.columns if isinstance(error, block.Singular) else np.empty(0)
            involved = [name for name in names if np.isin(self._columns[name], loose).any()]
            if involved and all(self._variables[name].kind == "Flat" for name in involved):
                raise ImproperError(
                    f"the posterior of {quoted(involved)} is improper: the prior is Flat, and the "
                    "data does not determine every element"
                ) from None
            if involved and all(
                name in self.islands or self._variables[name].kind == "Flat" for name in involved
            ):
                raise ImproperError(
                    f"the posterior of {quoted(involved)} is improper: the map of an ICAR has "
                    "unconnected parts, and the data does not determine the level of each"
                ) from None
            raise Refused(
                names,
                f"The posterior of {quoted(names)} is too ill-conditioned to solve, as when "
                "predictors repeat each other under wide priors",
                kind=Kind.NUMERICAL,
            ) from None
