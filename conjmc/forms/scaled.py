"""Forms that are multiplied by values which depend on the remainder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.forms import affine, monomial
from conjmc.forms.affine import Affine
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.monomial import Monomial
from conjmc.forms.tape import ONE, Columns
from conjmc.numerics import sparse
from conjmc.numerics.arrays import Array, Shape, compact, distinct, flatten, moved


@dataclass(frozen=True, eq=False)
class Scaled(Form):
    """`base * g[key]`, elementwise. `base` has the expression's shape, and is often constant."""

    names: frozenset[str]
    base: Monomial
    key: Array
    columns: Columns

    @property
    def shape(self) -> Shape:
        return self.base.shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Scaled":
        key = moved(self.key, self.shape, move)
        return Scaled(self.names, self.base.rearranged(move), key, self.columns)

    def constant(self) -> Array:
        if self.base.names:
            raise Unsupported("a product")
        return compact(self.base.offset)

    def values(self, givens: Array) -> Array:
        """The value at each column of g, along a new first axis."""
        return np.asarray(self.constant() * givens.T[:, np.broadcast_to(self.key, self.shape)])


def concatenate(forms: Sequence[Scaled]) -> Scaled:
    """Ravel the forms and join them end to end."""
    names = frozenset[str]().union(*(form.names for form in forms))
    key = np.concatenate([flatten(form.key, form.shape) for form in forms])
    return Scaled(names, monomial.concatenate([f.base for f in forms]), key, forms[0].columns)


def multiply(left: Scaled, right: Scaled) -> Scaled:
    base = monomial.multiply(left.base, right.base)
    key = left.columns.tape.product(left.key, right.key)
    return Scaled(left.names | right.names, base, key, left.columns)


def of_factors(form: Scaled, function: Callable[[Array], Array], exponent: float) -> Scaled:
    """Apply a function with f(a * b) = f(a) * f(b), and f(x) = x**exponent for positive x."""
    base = monomial.of_factor(form.base, function, exponent)
    if np.isnan(base.offset).any() or np.isnan(base.coefficient).any():
        raise Unsupported  # a root of two negative factors
    return Scaled(form.names, base, form.columns.tape.apply(function, form.key), form.columns)


def as_affine(form: Scaled) -> Affine:
    weights = form.constant()
    if weights.size == 1:
        [keys], pick = distinct(form.key)
    else:
        weights, keys = np.broadcast_arrays(weights, compact(form.key))
        pick = np.arange(keys.size).reshape(keys.shape)
    columns = flatten(form.columns.of_keys(keys), keys.shape)[:, None]
    matrix = sparse.from_rows(weights.reshape(-1, 1), columns, len(form.columns))
    matrix.eliminate_zeros()
    return Affine(form.names, np.zeros(()), matrix, np.broadcast_to(pick, form.shape))


def require_solvable(factor: Scaled, form: Affine) -> None:
    """Refuse a sum of products, over the last axis, that would take seconds to prove too large.

    That is one with many rows, each of many unknowns whose coefficients vary apart.
    """
    most, weights = limits.MAX_VARYING_DENSE, factor.constant()
    *rows, terms = np.broadcast_shapes(compact(factor.key).shape, compact(form.pick).shape)
    per_term = form.matrix.nnz / max(form.matrix.shape[0], 1)
    per_row = terms * per_term * np.count_nonzero(weights) / max(weights.size, 1)
    if min(math.prod(rows), per_row) <= most:
        return
    [unknowns], _ = distinct(factor.columns.unknown[form.matrix.indices] - ONE)
    [keys], _ = distinct(factor.key)
    if len(unknowns) > most and (len(keys) * per_term) ** 2 > 2 * limits.MAX_PRODUCTS:
        raise Unsupported(f"a dense matrix that is not known, of over {most:,} rows and columns")


def times_affine(factor: Scaled, form: Affine) -> Affine:
    shape = np.broadcast_shapes(factor.shape, form.shape)
    form = affine.scale(form, factor.constant())
    (picks, keys), pick = distinct(form.pick, factor.key)
    rows = affine.take_rows(form.matrix, picks)
    columns = factor.columns.times(rows.indices, keys[sparse.entry_rows(rows)])
    matrix = sparse.with_columns(rows, columns, len(factor.columns))
    product = Affine(factor.names | form.names, np.zeros(()), matrix, np.broadcast_to(pick, shape))
    if not compact(form.offset).any():
        return product
    offset = Monomial.constant(np.broadcast_to(form.offset, shape))
    return affine.add(product, as_affine(Scaled(factor.names, offset, factor.key, factor.columns)))
