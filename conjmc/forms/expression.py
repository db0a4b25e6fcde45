"""Elementwise formulas, which simplify as they are built.

Whatever is known to be positive has a closed form for its logarithm. So a link and the logarithm
in a density cancel, in any spelling: log(1 - 1 / (1 + exp(-x))) becomes -softplus(x).
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from conjmc.forms.base import Unsupported
from conjmc.forms.functions import FUNCTIONS
from conjmc.numerics.arrays import Array, compact

type Operand = Expression | Array | float
type Weighted = tuple[Expression, float]


class Expression:
    """`op` applied to `args`. It is a name in `FUNCTIONS`, or one of these.

    | `op` | `value` |
    | --- | --- |
    | constant | a float, or an array |
    | leaf | anything that stands for an array of unknown values |
    | sum | the coefficient of each argument, and a number to add |
    | product | None. No factor is a product or a number. |
    | power | the exponent, a float |
    """

    __slots__ = "_hash", "_key", "args", "op", "value"
    __array_ufunc__ = None  # so that `array * expression` comes here

    def __init__(self, op: str, args: Sequence["Expression"] = (), value: Any = None) -> None:
        self.op, self.args, self.value = op, tuple(args), value
        self._key: tuple[Any, ...]
        if op == "sum":
            self._key = op, frozenset(zip(args, value[0], strict=True)), value[1]
        else:
            self._key = op, self.args, id(value) if isinstance(value, np.ndarray) else value
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        is_like = isinstance(other, Expression) and self._hash == other._hash
        return is_like and self._key == other._key  # type: ignore[attr-defined]

    def __add__(self, other: Operand) -> "Expression":
        return combination([(self, 1.0), (of(other), 1.0)])

    def __sub__(self, other: Operand) -> "Expression":
        return combination([(self, 1.0), (of(other), -1.0)])

    def __rsub__(self, other: Operand) -> "Expression":
        return of(other) - self

    def __neg__(self) -> "Expression":
        return combination([(self, -1.0)])

    def __mul__(self, other: Operand) -> "Expression":
        return product([self, of(other)])

    def __truediv__(self, other: Operand) -> "Expression":
        return self * power(of(other), of(-1.0))

    __radd__, __rmul__ = __add__, __mul__

    @property
    def is_constant(self) -> bool:
        return self.op == "constant"

    @property
    def number(self) -> float | None:
        """Its value, if that is one number for all elements."""
        return self.value if self.is_constant and isinstance(self.value, float) else None


def of(value: Operand) -> Expression:
    if isinstance(value, Expression):
        return value
    array = np.asarray(compact(value), dtype=float)
    is_uniform = array.size == 1 or (array.size and array.min() == array.max())
    return Expression("constant", value=float(array.flat[0]) if is_uniform else array)


def leaf(value: Any) -> Expression:
    return Expression("leaf", value=value)


def nodes(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct part, after its arguments."""
    found: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        if node not in found:
            for arg in node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def mapped(root: Expression, replace: Callable[[Expression], Expression]) -> Expression:
    """With its leaves and constants replaced, and simplified anew."""

    @functools.cache
    def visit(node: Expression) -> Expression:
        if node.op == "switch" and (number := visit(node.args[0]).number) is not None:
            return visit(node.args[1 if number else 2])
        return rebuilt(node, list(map(visit, node.args))) if node.args else replace(node)

    return visit(root)


def rebuilt(node: Expression, args: Sequence[Expression]) -> Expression:
    if node.op == "sum":
        return combination(zip(args, node.value[0], strict=True), node.value[1])
    if node.op == "power":
        return power(args[0], of(node.value))
    return product(args) if node.op == "product" else call(node.op, *args)


def addends(x: Expression) -> tuple[list[Weighted], float]:
    """The terms of a sum with their coefficients, and the number added to them."""
    if x.op == "sum":
        return list(zip(x.args, x.value[0], strict=True)), x.value[1]
    return ([(x, 1.0)], 0.0) if x.number is None else ([], x.number)


def combination(terms: Iterable[Weighted], number: float = 0.0) -> Expression:
    """A linear combination."""
    totals: dict[Expression, float] = {}
    for term, coefficient in terms:
        inner, added = addends(term)
        number += coefficient * added if added and coefficient else 0.0
        for x, factor in inner:
            totals[x] = totals.get(x, 0.0) + coefficient * factor
    totals = {x: coefficient for x, coefficient in totals.items() if coefficient}
    if all(x.is_constant for x in totals):
        return of(sum((x.value * coefficient for x, coefficient in totals.items()), number))
    if not number and list(totals.values()) == [1]:
        return next(iter(totals))
    return Expression("sum", list(totals), (tuple(totals.values()), number))


def product(factors: Iterable[Expression]) -> Expression:
    number, arrays, exponents, others = 1.0, list[Array](), list[Weighted](), list[Expression]()
    for factor in factors:
        terms, added = addends(factor)
        if not terms:
            number *= added
            continue
        if len(terms) == 1 and not added:
            factor, number = terms[0][0], number * terms[0][1]
        for x in factor.args if factor.op == "product" else [factor]:
            if x.is_constant:
                arrays.append(x.value)
            elif x.op == "exp":
                exponents.append((x.args[0], 1.0))
            else:
                others.append(x)
    merged = [of(functools.reduce(np.multiply, arrays))] if arrays else []
    merged += [call("exp", combination(exponents))] if exponents else []
    if any(x.number is not None for x in merged) or sum(x.is_constant for x in merged) > 1:
        return product([of(number), *merged, *others])
    others = [*merged, *others] or [of(1.0)]
    return combination([(others[0] if len(others) == 1 else Expression("product", others), number)])


def power(base: Expression, exponent: Expression) -> Expression:
    if base.is_constant and exponent.is_constant:
        return of(np.float_power(base.value, exponent.value))
    if exponent.number in (0, 1):
        return base if exponent.number else of(1.0)
    # A negative base has a power only for whole exponents, which unknowns give no mass.
    if is_nonnegative(base) or not exponent.is_constant:
        return call("exp", exponent * call("log", base))
    if exponent.number is None:
        raise Unsupported("a power of what may be negative")
    if base.op == "product" and exponent.number == -1:
        return product(power(factor, exponent) for factor in base.args)
    return Expression("power", [base], exponent.number)


def call(op: str, *operands: Operand) -> Expression:
    """Apply one of `FUNCTIONS`."""
    args = list(map(of, operands))
    if all(x.is_constant for x in args):
        return of(FUNCTIONS[op](*(np.atleast_1d(x.value) for x in args)))
    simpler = _SIMPLIFIERS[op](*args) if op in _SIMPLIFIERS else None
    return Expression(op, args) if simpler is None else simpler


def sigmoid(x: Expression) -> Expression:
    return call("exp", -call("softplus", -x))


def normal_cdf(x: Expression) -> Expression:
    return call("exp", call("log_ndtr", x))


def sign(x: Expression) -> Array | float | None:
    """The sign that each element has at all finite values of the leaves, if that is known."""
    if x.is_constant:
        return np.asarray(np.sign(x.value))
    if x.op in _SIGNS:
        return _SIGNS[x.op]
    if x.op == "switch" and x.args[0].is_constant:
        first, second = map(sign, x.args[1:])
        return None if first is None or second is None else np.where(x.args[0].value, first, second)
    if x.op == "product":
        signs = [found for arg in x.args if (found := sign(arg)) is not None]
        return math.prod(signs) if len(signs) == len(x.args) else None
    if x.op != "sum":
        return None
    terms, number = addends(x)
    signs = [found * np.sign(c) for term, c in terms if (found := sign(term)) is not None]
    if len(signs) == len(terms):
        for side in (1, -1):
            if all(np.all(side * s >= 0) for s in (*signs, number)):
                return np.asarray(np.sign(sum(signs, np.sign(number))))
    if (difference := _difference(x)) is not None:  # of two positive values
        return sign(difference[0] - difference[1])
    if (factored := _factored(x)) is not None:
        return sign(factored)
    return -1.0 if logit_of(x) is not None else 1.0 if logit_of(-x) is not None else None


def is_nonnegative(x: Expression) -> bool:
    return (known := sign(x)) is not None and bool(np.all(known >= 0))


def logit_of(x: Expression) -> Expression | None:
    """The t for which x is log(sigmoid(t)), if there is one."""
    for term, coefficient in addends(x)[0]:
        if term.op == "softplus" and coefficient == -1:
            if (rest := x + term).number == 0:
                return -term.args[0]
            if rest == term.args[0]:
                return rest
    return None


def _logs_of_terms(x: Expression) -> Iterator[tuple[Expression, bool]]:
    """The log size of each term of a sum of nonnegative values, and whether it is added."""
    terms, number = addends(x)
    for term, coefficient in [*terms, *([(of(1.0), number)] if number else [])]:
        yield call("log", term) + math.log(abs(coefficient)), coefficient > 0


def _difference(x: Expression) -> tuple[Expression, Expression] | None:
    """The a and b for which the sum x is exp(a) - exp(b)."""
    terms, number = addends(x)
    if len(terms) + bool(number) != 2 or any(term.op != "exp" for term, _ in terms):
        return None
    (a, is_added), (b, is_also_added) = _logs_of_terms(x)
    return None if is_added == is_also_added else (a, b) if is_added else (b, a)


def _factored(x: Expression) -> Expression | None:
    """The sum f + c f g as f (1 + c g), where f is a sum: the chance of neither of two events."""
    for term, coefficient in addends(x)[0]:
        if term.op != "product" or (rest := x - term * coefficient).op != "sum":
            continue
        if term.args.count(rest) == 1:
            return rest * (product(y for y in term.args if y != rest) * coefficient + 1)
    return None


def _log(x: Expression) -> Expression | None:
    if x.op == "exp":
        return x.args[0]
    if x.op == "switch" and x.args[0].is_constant:
        return call("switch", x.args[0], *(call("log", branch) for branch in x.args[1:]))
    if x.op == "product" and sum(not is_nonnegative(arg) for arg in x.args) <= 1:
        return combination((call("log", arg), 1.0) for arg in x.args)
    if x.op != "sum":
        return None
    if (difference := _difference(x)) is not None:
        return _log_difference(*difference)
    if (factored := _factored(x)) is not None:
        return _log(factored)
    terms, number = addends(x)
    is_single = len(terms) == 1 and not number
    if number >= 0 and all(c > 0 and (is_single or _is_positive(term)) for term, c in terms):
        return call("logsumexp", *(size for size, _ in _logs_of_terms(x)))
    return None


def _is_positive(x: Expression) -> bool:
    is_plain = x.op == "exp" or (x.op == "product" and not x.args[0].is_constant)
    return is_plain and (known := sign(x)) is not None and bool(np.all(known > 0))


def _log_difference(a: Expression, b: Expression) -> Expression:
    """log(exp(a) - exp(b)), in a form that keeps its digits in both tails of an ordinal model."""
    if (upper := logit_of(a)) is not None and (lower := logit_of(b)) is not None:
        return a - call("softplus", lower) + call("log1mexp", lower - upper)
    if a.op == b.op == "log_ndtr":
        return call("log_ndtr_between", b.args[0], a.args[0])
    return a + call("log1mexp", b - a)


def _log1mexp(x: Expression) -> Expression | None:
    if (logit := logit_of(x)) is not None:
        return -call("softplus", logit)
    if x.op == "log_ndtr":
        return call("log_ndtr", -x.args[0])
    return x.args[0] if x.op == "log1mexp" and is_nonnegative(-x.args[0]) else None


def _logsumexp(*args: Expression) -> Expression | None:
    kept = sorted((x for x in args if x.number != -np.inf), key=lambda x: not x.is_constant)
    if len(kept) == 2 and (not kept[0].is_constant or np.isfinite(kept[0].value).all()):
        return kept[0] + call("softplus", kept[1] - kept[0])
    return kept[0] if len(kept) == 1 else None


def _switch(condition: Expression, chosen: Expression, other: Expression) -> Expression | None:
    if condition.number is not None:
        return chosen if condition.number else other
    if not condition.is_constant and other.number == -np.inf:
        return chosen + call("require", condition)
    if not condition.is_constant and chosen.number == -np.inf:
        return other + call("require", 1 - condition)
    return None


def _by_sign(result: Callable[[Expression, Any], Operand]) -> Callable[..., Expression | None]:
    return lambda x: None if (known := sign(x)) is None else of(result(x, known))


_SIGNS = {"exp": 1.0, "softplus": 1.0, "log_ndtr": -1.0, "log1mexp": -1.0}
_SIMPLIFIERS: dict[str, Callable[..., Expression | None]] = {
    "abs": _by_sign(lambda x, known: x * known),
    "is_nonnegative": _by_sign(lambda _, known: np.asarray(known >= 0)),
    "is_positive": _by_sign(lambda _, known: np.asarray(known > 0)),
    "log": _log,
    "log1mexp": _log1mexp,
    "logsumexp": _logsumexp,
    "sign": _by_sign(lambda _, known: known),
    "switch": _switch,
}
