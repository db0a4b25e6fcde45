"""The log densities of distributions as elementwise formulas: one entry each.

An entry's density is PyMC's own formula, unless that would be slow or would lose digits.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.type_other import NoneConst

from conjmc.forms import algebra, nonlinear
from conjmc.forms.algebra import Value, shape_of
from conjmc.forms.base import Opaque, Unsupported
from conjmc.forms.expression import Expression, addends, call, combination, logit_of, of, sign
from conjmc.forms.nonlinear import Nonlinear, formula_of
from conjmc.forms.scaled import Scaled
from conjmc.graph.compat import logcdf, logprob
from conjmc.graph.density.variable import conjuncts
from conjmc.graph.distributions import display_name, distribution_of, is_builtin
from conjmc.graph.evaluate import rearrange
from conjmc.graph.evaluate.interpreter import leaf_value
from conjmc.graph.read.nonlinear import elementwise
from conjmc.graph.walk import Node, Symbol, Walker
from conjmc.numerics.arrays import Array, flat_indices

type Read = Callable[[Sequence[Symbol]], list[Value]]
type Formula = Callable[..., Expression]


@dataclass(frozen=True)
class Likelihood:
    """`logp` and `logcdf`, if given, take the value and then the op's parameters, as formulas.

    `location` and `scale` are places among the parameters. The value is standardised by them
    first, so that the nearest Gaussian narrows with an unknown scale as the density does.
    `whole` reads a distribution that is not elementwise, from (reader, node, data).
    """

    logp: Formula | None = None
    logcdf: Formula | None = None
    location: int | None = None
    scale: int | None = None
    whole: Callable[[Read, Node, Array], Expression] | None = None


def likelihood_of(op: Any) -> Likelihood | None:
    return LIKELIHOODS.get(display_name(op)) if distribution_of(op) or is_builtin(op) else None


def log_density(read: Read, node: Node, value: Value) -> Expression:
    """Of each element of `value`. It is -inf or NaN where the parameters are invalid."""
    if (likelihood := likelihood_of(node.op)) is None:
        raise Unsupported(f"a {display_name(node.op)}")
    if likelihood.whole:
        return likelihood.whole(read, node, value)
    arguments, log_scale = _standardised(likelihood, value, _parameters(read, node))
    logp, conditions = pymc_formula(logprob, node, arguments, only_conditions=bool(likelihood.logp))
    return (likelihood.logp(*arguments) if likelihood.logp else logp) + conditions - log_scale


def _log_cdf(read: Read, node: Node, value: Array) -> Expression:
    likelihood = likelihood_of(node.op)
    if likelihood is None or likelihood.whole:
        raise Unsupported(f"a censored {display_name(node.op)}")
    arguments, _ = _standardised(likelihood, value, _parameters(read, node))
    if likelihood.logcdf:
        return likelihood.logcdf(*arguments)
    return pymc_formula(logcdf, node, arguments)[0]


def _parameters(read: Read, node: Node) -> list[Value]:
    """A curve, such as K sigmoid(a + b x), may have modes that only a thorough search finds."""
    parameters = _known(read(node.op.dist_params(node)))
    curves = [x.formula for x in parameters if isinstance(x, Nonlinear)]
    linear = sum(not isinstance(x, np.ndarray | Scaled | Nonlinear) for x in parameters)
    if any(isinstance(x, nonlinear.Bilinear) for x in parameters):  # it has a search of its own
        return parameters
    if nonlinear.count_predictors(curves) > len(curves) + linear * (len(curves) > 1):
        raise Unsupported("more than one linear predictor")
    return parameters


def _known(values: list[Value]) -> list[Value]:
    for value in values:
        if isinstance(value, Opaque):
            raise Unsupported(value.through or "a variable that cannot be read")
        if isinstance(value, Nonlinear) and not nonlinear.is_monotone(value.formula):
            raise Unsupported("a formula that is not a link")
    return values


def _standardised(
    likelihood: Likelihood, value: Value, parameters: Sequence[Value]
) -> tuple[list[Expression], Expression]:
    """The value and the parameters as formulas, and the log of the scale that was divided out."""
    formulas, at, by = list(map(formula_of, parameters)), likelihood.location, likelihood.scale
    if at is None or by is None:
        return [formula_of(value), *formulas], of(0.0)
    residual, scale = formula_of(value) - formulas[at], formulas[by]
    standard = residual / scale
    if isinstance(parameters[by], Scaled) and nonlinear.is_affine(residual):
        standard = formula_of(algebra.divide(nonlinear.as_affine(residual), parameters[by]))
    formulas[at], formulas[by] = of(0.0), of(1.0)
    return [standard, *formulas], call("log", scale)


_FORMULAS: dict[tuple[Any, type], tuple[list[Symbol], Symbol]] = {}


def pymc_formula(
    method: Any, node: Node, arguments: Sequence[Expression], only_conditions: bool = False
) -> tuple[Expression, Expression]:
    """PyMC's `logprob` or `logcdf`, and what is 0 where its conditions hold and else -inf."""
    if (key := (method, type(node.op))) not in _FORMULAS:
        value, *inputs = symbols = [pt.dscalar() for _ in arguments]
        at = (value,) if method is logprob else value
        _FORMULAS[key] = symbols, method(node.op, at, node.inputs[0], NoneConst, *inputs)
    (symbols, result), checks = _FORMULAS[key], list[Symbol]()

    def apply(step: Node, inputs: list[Expression]) -> list[Expression]:
        if isinstance(step.op, (CheckAndRaise, DimShuffle, *rearrange.IDENTITIES)):
            return inputs[:1]
        return [elementwise(step, inputs) if isinstance(step.op, Elemwise) else _UNREAD]

    while result.owner and isinstance(result.owner.op, CheckAndRaise):
        result, *more = result.owner.inputs
        checks += [part for check in more for part in conjuncts(check)]
    walk = Walker(dict(zip(symbols, arguments, strict=True)), apply, lambda x: of(leaf_value(x)))
    conditions = combination((call("require", x), 1.0) for x in walk(checks))
    return _UNREAD if only_conditions else walk([result])[0], conditions


_UNREAD = of(np.nan)  # such as the `all` of an inner check; the guard would find it in a density


def _negative_binomial(y: Expression, n: Expression, p: Expression) -> Expression:
    """PyMC's also computes a Poisson's, for an `n` above 1e10."""
    ways = call("gammaln", y + n) - call("gammaln", n) - call("gammaln", y + 1)
    if (odds := logit_of(log_p := call("log", p))) is not None:
        return ways + (n + y) * log_p - y * odds
    return ways + n * log_p + y * call("log", 1 - p)


def _asymmetric_laplace(
    y: Expression, b: Expression, kappa: Expression, mu: Expression
) -> Expression:
    """PyMC's has the sign of the residual in an exponent."""
    size, residual, inverse = call("abs", y - mu), y - mu, of(1.0) / kappa
    loss = (kappa + inverse) * size + (kappa - inverse) * residual
    return call("log", b) - call("log", kappa + inverse) - b * loss / 2


def _normal_log_cdf(y: Expression, mu: Expression, sigma: Expression) -> Expression:
    return call("log_ndtr", (y - mu) / sigma)


def probabilities_of(node: Node) -> Symbol | None:
    """The parameter whose vectors must sum to 1, if any. No formula shows that: the guard does."""
    if (name := display_name(node.op)) == "Mixture":
        return node.inputs[1]
    return node.op.dist_params(node)[-1] if name in ("Categorical", "Multinomial") else None


def _probabilities(read: Read, node: Node) -> tuple[Value, Expression]:
    """Those of `probabilities_of`, and the condition that none is negative."""
    [p] = _known(read([probabilities_of(node)]))
    terms = (x for x in nonlinear.slices(p, shape_of(p), -1) if sign(x) is None)
    conditions = combination((_domain(call("log", x)), 1.0) for x in terms)
    return p, nonlinear.rearranged(conditions, (*shape_of(p)[:-1], 1), lambda x: x[..., 0])


def _domain(log: Expression) -> Expression:
    """What is 0 where a logarithm has a value, and else -inf."""
    if log.op == "switch":
        return call("switch", log.args[0], *map(_domain, log.args[1:]))
    if log.op in _DOMAINS:
        return call("require", call("is_nonnegative", _DOMAINS[log.op](*log.args)))
    return combination((_domain(x), 1.0) for x in log.args if log.op == "sum")


# What must not be negative for a function to have a value.
_DOMAINS: dict[str, Formula] = {
    "log": lambda x: x,
    "log1mexp": lambda x: -x,
    "log_ndtr_between": lambda lower, upper: upper - lower,
}


def _picked(p: Value, label: Array) -> Expression:
    shape = shape_of(p)
    places = flat_indices(shape)[..., 0] + label
    return nonlinear.rearranged(formula_of(p), shape, functools.partial(np.take, indices=places))


def _categorical(read: Read, node: Node, y: Array) -> Expression:
    p, conditions = _probabilities(read, node)
    return call("log", _picked(p, y)) + conditions


def _multinomial(read: Read, node: Node, y: Array) -> Expression:
    """The terms of each vector are spread over its elements."""
    n, _ = node.op.dist_params(node)
    p, conditions = _probabilities(read, node)
    if not isinstance(read([n])[0], np.ndarray):
        raise Unsupported("an unknown `n`")
    batch = np.broadcast_shapes(y.shape[:-1], shape_of(p)[:-1])
    whole = conditions + call("gammaln", y.sum(-1) + 1) / y.shape[-1]
    whole = nonlinear.rearranged(whole, batch, lambda x: x[..., None])
    return call("switch", y > 0, call("log", formula_of(p)) * y, 0) - call("gammaln", y + 1) + whole


def is_zero_inflated(mixture: Node) -> bool:
    components = mixture.inputs[2:]
    return len(components) == 2 and display_name(components[0].owner.op) == "DiracDelta"


def _zero_inflated(read: Read, node: Node, y: Array) -> Expression:
    if not is_zero_inflated(node):
        raise Unsupported("a mixture")
    atom, other = (component.owner for component in node.inputs[2:])
    [place], (w, conditions) = read(atom.op.dist_params(atom)), _probabilities(read, node)
    if not isinstance(place, np.ndarray) or other.op.ndim_supp:
        raise Unsupported("a mixture")
    inflated, rest = (call("log", _picked(w, np.array(k))) for k in range(2))
    rest += log_density(read, other, y)
    conditions += _conditions(read, other, y)
    return call("switch", y == place, call("logsumexp", inflated, rest), rest) + conditions


def _censored(read: Read, node: Node, y: Array) -> Expression:
    base, (lower, upper) = node.inputs[0].owner, read(node.inputs[1:3])
    if not (isinstance(lower, np.ndarray) and isinstance(upper, np.ndarray)):
        raise Unsupported("an unknown bound")
    result = log_density(read, base, y)
    if (y == upper).any():
        last = y - (node.inputs[0].dtype[0] != "f")  # a count at the bound is censored too
        result = call("switch", y == upper, call("log1mexp", _log_cdf(read, base, last)), result)
    if (y == lower).any():
        result = call("switch", y == lower, _log_cdf(read, base, y), result)
    return result + _conditions(read, base, y)


def _truncated_normal(read: Read, node: Node, y: Array) -> Expression:
    lower, upper = read(node.op.dist_params(node)[2:])
    if not (isinstance(lower, np.ndarray) and isinstance(upper, np.ndarray)):
        raise Unsupported("an unknown bound")
    inside = of(np.where((lower <= y) & (y <= upper), 0, -np.inf))
    return log_truncated_normal(read, node, y, lower, upper) + inside


def log_truncated_normal(
    read: Read, node: Node, value: Value, lower: Array | float, upper: Array | float
) -> Expression:
    """Of a `value` between the bounds."""
    normal, is_open = as_normal(node), [np.isinf(x) for x in (lower, upper)]
    if any(x.any() and not x.all() for x in is_open):
        raise Unsupported("a bound that only some rows have")
    parameters = _parameters(read, normal)
    low, high = (
        None if x.all() else _standardised(LIKELIHOODS["Normal"], np.asarray(end), parameters)[0][0]
        for end, x in zip((lower, upper), is_open, strict=True)
    )
    if low and high:
        log_mass = call("log_ndtr_between", low, high)
    else:
        log_mass = call("log_ndtr", -low if low else high or np.inf)
    return log_density(read, normal, value) - log_mass


def as_normal(node: Node) -> Node:
    """With the same first two parameters."""
    return pt.random.normal.make_node(node.inputs[0], None, *node.op.dist_params(node)[:2])


def _conditions(read: Read, part: Node, y: Array) -> Expression:
    """As in PyMC, a part's parameters must be valid on rows that do not use its density too."""
    likelihood = LIKELIHOODS[display_name(part.op)]
    if likelihood.whole:
        raise Unsupported(f"a nested {display_name(part.op)}")
    likelihood = dataclasses.replace(likelihood, scale=None)
    arguments, _ = _standardised(likelihood, y, _parameters(read, part))
    return pymc_formula(logprob, part, arguments, only_conditions=True)[1]


def _hurdle(read: Read, node: Node, y: Array) -> Expression:
    """The counts that passed a hurdle. The planner has split the hurdle itself off."""
    if distribution_of(node.op) is None or node.op.dtype != "int64":
        raise Unsupported("a hurdle that cannot be split")
    psi, *parameters = node.op.dist_params(node)
    if formula_of(_known(read([psi]))[0]).number != 1:
        raise Unsupported("a hurdle that cannot be split")
    base = node.op.positive.make_node(node.inputs[0], None, *parameters)
    zero = log_density(read, base, np.zeros(()))
    required = combination([x for x in addends(zero)[0] if x[0].op == "require"])
    return log_density(read, base, y) - call("log1mexp", zero - required)


LIKELIHOODS: dict[str, Likelihood] = {
    "AsymmetricLaplace": Likelihood(_asymmetric_laplace),
    "Bernoulli": Likelihood(),
    "Beta": Likelihood(),
    "BetaBinomial": Likelihood(),
    "Binomial": Likelihood(),
    "Categorical": Likelihood(whole=_categorical),
    "Cauchy": Likelihood(location=0, scale=1),
    "Censored": Likelihood(whole=_censored),
    "Exponential": Likelihood(),
    "Gamma": Likelihood(),
    "Geometric": Likelihood(),
    "Gumbel": Likelihood(location=0, scale=1),
    "HalfCauchy": Likelihood(),
    "HalfFlat": Likelihood(),
    "HalfNormal": Likelihood(),
    "HalfStudentT": Likelihood(),
    "Hurdle": Likelihood(whole=_hurdle),
    "InverseGamma": Likelihood(),
    "Laplace": Likelihood(location=0, scale=1),
    "Logistic": Likelihood(location=0, scale=1),
    "LogNormal": Likelihood(logcdf=lambda y, *rest: _normal_log_cdf(call("log", y), *rest)),
    "Mixture": Likelihood(whole=_zero_inflated),
    "Multinomial": Likelihood(whole=_multinomial),
    "NegativeBinomial": Likelihood(_negative_binomial),
    "Normal": Likelihood(logcdf=_normal_log_cdf, location=0, scale=1),
    "Poisson": Likelihood(),
    "SkewNormal": Likelihood(location=0, scale=1),
    "StudentT": Likelihood(location=1, scale=2),
    "TruncatedNormal": Likelihood(whole=_truncated_normal),
    "Wald": Likelihood(),
    "Weibull": Likelihood(),
}
