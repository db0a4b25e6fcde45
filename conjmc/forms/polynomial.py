"""Sums of products of single elements, such as scores times loadings."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from conjmc import limits
from conjmc.forms import monomial
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.monomial import Monomial
from conjmc.numerics.arrays import Array, Shape, compact

type Product = tuple[Monomial, ...]


@dataclass(frozen=True, eq=False)
class Polynomial(Form):
    """A sum of `products`. Factors are broadcast views, so a table costs rows plus columns."""

    products: Sequence[Product]

    @classmethod
    def of(cls, factor: Monomial) -> "Polynomial":
        return cls([(factor,)])

    @property
    def names(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset[str]().union(*(f.names for product in self.products for f in product))

    @property
    def shape(self) -> Shape:
        return self.products[0][0].shape

    def rearranged(self, move: Callable[[Array], Array]) -> "Polynomial":
        first = self.products[0][0].rearranged(move)
        _check_size(len(self.products), compact(first.slot).size)
        return Polynomial([tuple(f.rearranged(move) for f in product) for product in self.products])

    def live_products(self) -> list[Product]:
        return [product for product in self.products if not any(map(_is_zero, product))]

    def broadcast(self, shape: Shape) -> "Polynomial":
        return self.rearranged(lambda x: np.broadcast_to(x, shape))


def add(left: Polynomial, right: Polynomial) -> Polynomial:
    shape = np.broadcast_shapes(left.shape, right.shape)
    return Polynomial([*left.broadcast(shape).products, *right.broadcast(shape).products])


def multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    shape = np.broadcast_shapes(left.shape, right.shape)
    _check_size(len(left.products) * len(right.products), 1)
    pairs = itertools.product(left.broadcast(shape).products, right.broadcast(shape).products)
    return Polynomial([first + second for first, second in pairs])


def sum_last(form: Polynomial) -> Polynomial:
    _check_size(len(form.products) * form.shape[-1], 1)
    slices = (form.rearranged(operator.itemgetter((..., k))) for k in range(form.shape[-1]))
    zero = (Monomial.constant(np.broadcast_to(0.0, form.shape[:-1])),)
    return Polynomial([product for part in slices for product in part.live_products()] or [zero])


def concatenate(forms: Sequence[Polynomial]) -> Polynomial:
    """Ravel the forms and join them end to end. Each product is zero outside its own form."""
    sizes = [math.prod(form.shape) for form in forms]
    _check_size(sum(len(form.products) for form in forms), sum(sizes))
    products = []
    for index, form in enumerate(forms):
        before, after = (
            Monomial.constant(np.broadcast_to(0.0, sum(part)))
            for part in (sizes[:index], sizes[index + 1 :])
        )
        products += [
            tuple(monomial.concatenate([before, f, after]) for f in product)
            for product in form.products
        ]
    return Polynomial(products)


def _is_zero(factor: Monomial) -> bool:
    return not (factor.live.any() or compact(factor.offset).any())


def _check_size(products: int, elements: int) -> None:
    entries = products * elements
    if products > limits.MAX_POLYNOMIAL_TERMS or entries > limits.MAX_POLYNOMIAL_ENTRIES:
        raise Unsupported(
            f"{products:,} products in each of {elements:,} elements, where the limits are "
            f"{limits.MAX_POLYNOMIAL_TERMS:,} in one and {limits.MAX_POLYNOMIAL_ENTRIES:,} in all"
        )
