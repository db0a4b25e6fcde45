"""Which of PyMC's densities integrate to 1, as those of a model must for it to have an evidence."""

from collections.abc import Iterable, Iterator, Sequence

from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph.op import HasInnerGraph
from pytensor.tensor.random.op import RNGConsumerOp

from conjmc.graph import compat
from conjmc.graph.density.coordinates import WITH_ATOMS
from conjmc.graph.density.transforms import is_positive
from conjmc.graph.distributions import display_name, distribution_of, is_builtin
from conjmc.graph.model import ModelGraph, Variable
from conjmc.graph.walk import Node, Symbol, nodes_between

# A test integrates each of these. One that takes distributions is normalised if they are.
_NAMES = """
    AsymmetricLaplace AutoRegressive Bernoulli Beta BetaBinomial Binomial Categorical Cauchy
    Censored DiracDelta Dirichlet DirichletMultinomial DiscreteUniform DiscreteWeibull EulerMaruyama
    ExGaussian Exponential GARCH11 Gamma Geometric Gumbel HalfCauchy HalfNormal HalfStudentT Hurdle
    HyperGeometric Interpolated InverseGamma KroneckerNormal Kumaraswamy Laplace LKJCholeskyCov
    LKJCorr Logistic LogNormal MatrixNormal Mixture Moyal Multinomial MvNormal MvStudentT
    NegativeBinomial Normal Pareto Poisson RandomWalk Rice SkewNormal SkewStudentT
    StickBreakingWeights StudentT Triangular Truncated TruncatedNormal Uniform VonMises Wald Weibull
    Wishart ZeroSumNormal
"""
NORMALISED = frozenset(_NAMES.split())
_IMPROPER = ("Flat", "HalfFlat", "ICAR")


def why_unnormalised(graph: ModelGraph) -> str:
    """What keeps the joint density from being known to integrate to 1; empty if nothing does."""
    carried = graph.carried.names  # their integral is known
    for name in (name for name in graph.potentials if name not in carried):
        return f"the Potential `{name}` leaves the density unnormalised"
    for variable in (v for v in graph.variables.values() if v.name not in carried):
        if variable.obstacle:
            return f"`{variable.name}` {variable.obstacle}, and leaves the density unnormalised"
        if variable.node is None:  # missing cells, which the density of their rows covers
            continue
        if repeats_data(variable):
            return f"the shape of `{variable.name}` repeats its data"
        for node in (variable.node, *_random_nodes(graph.symbols, variable.node.inputs)):
            if fault := _fault(node):
                role = "likelihood" if variable.observed else "prior"
                return f"the {role} of `{variable.name}` {fault}"
    return ""


def _fault(node: Node) -> str:
    op, name = node.op, display_name(node.op)
    if isinstance(op, CustomSymbolicDistRV) and op.inline_logprob:
        # PyMC derives its density from those that it is made of.
        inner = _random_nodes(op.inner_inputs, op.inner_outputs)
        return next(filter(None, map(_fault, inner)), "")
    if not (is_builtin(op) or distribution_of(op)):
        return "has a hand-written `logp`, which is not known to be normalised"
    if name in _IMPROPER:
        return f"is improper, as {name} has no normalising constant"
    if name not in NORMALISED:
        return f"is not known to be normalised, as PyMC's {name} density may lack a constant"
    if name in ("Censored", "Truncated"):
        base = display_name(op.base_rv_op if name == "Truncated" else node.inputs[0].owner.op)
        if base in compat.FAULTY_CDFS:
            return f"is not normalised, as the {base} distribution function is wrong in this PyMC"
    if name == "Truncated":
        return _fault(op.base_rv_op.make_node(*node.inputs[:-2]))
    if name == "LKJCholeskyCov" and not _is_positive(node.inputs[-1]):
        return "is not normalised unless its `sd_dist` is of positive values only"
    if name in compat.FAULTY:
        return f"is not normalised, as the {name} density has a wrong constant in this PyMC"
    if name == "Mixture" and any(map(_has_atoms, node.inputs[2:])):
        return "is not normalised, as it adds the probability of single values to a density"
    return ""


def _random_nodes(inputs: Iterable[Symbol], outputs: Sequence[Symbol]) -> Iterator[Node]:
    """The distributions between these, also in the body of a `scan`."""
    for node in nodes_between(set(inputs), outputs):
        if isinstance(node.op, RNGConsumerOp):
            yield node
        elif isinstance(node.op, HasInnerGraph):
            yield from _random_nodes(node.op.inner_inputs, node.op.inner_outputs)


def repeats_data(variable: Variable) -> bool:
    """Whether its shape is known to be larger than that of its data."""
    if variable.value is None:
        return False
    lengths = zip(variable.value.type.shape[::-1], variable.symbol.type.shape[::-1], strict=False)
    return any(given == 1 and (declared or 1) > 1 for given, declared in lengths)


def _is_positive(distribution: Symbol) -> bool:
    try:
        return is_positive(distribution)
    except NotImplementedError:  # a bound is itself a variable
        return False


def _has_atoms(component: Symbol) -> bool:
    return component.dtype.startswith("float") and display_name(component.owner.op) in WITH_ATOMS
