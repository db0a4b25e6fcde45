"""The distributions whose parameters conjmc can read, by the exact type of their op."""

from dataclasses import dataclass
from typing import Any

from pymc.distributions import continuous, discrete, multivariate
from pytensor.tensor.random import basic
from pytensor.tensor.random.op import RNGConsumerOp

from conjmc.graph.compat import class_name
from conjmc.graph.ops import counted, hurdle, wishart


@dataclass(frozen=True)
class Distribution:
    """A distribution's name and the op's parameters: a Gamma's has a scale, not PyMC's rate."""

    name: str
    parameters: tuple[str, ...]
    core_ndims: tuple[int, ...]


def _entry(name: str, parameters: str = "", *core_ndims: int) -> Distribution:
    names = tuple(parameters.split())
    return Distribution(name, names, core_ndims or (0,) * len(names))


FLAT = _entry("Flat")

_BY_OP: dict[type, Distribution] = {
    basic.BernoulliRV: _entry("Bernoulli", "p"),
    basic.BetaRV: _entry("Beta", "alpha beta"),
    basic.BetaBinomialRV: _entry("BetaBinomial", "n alpha beta"),
    basic.GumbelRV: _entry("Gumbel", "mu beta"),
    basic.LogisticRV: _entry("Logistic", "mu s"),
    basic.BinomialRV: _entry("Binomial", "n p"),
    basic.CategoricalRV: _entry("Categorical", "p", 1),
    basic.CauchyRV: _entry("Cauchy", "alpha beta"),
    basic.DirichletRV: _entry("Dirichlet", "a", 1),
    basic.ExponentialRV: _entry("Exponential", "scale"),
    basic.GammaRV: _entry("Gamma", "alpha scale"),
    basic.GeometricRV: _entry("Geometric", "p"),
    basic.HalfNormalRV: _entry("HalfNormal", "loc sigma"),
    basic.InvGammaRV: _entry("InverseGamma", "alpha beta"),
    basic.LaplaceRV: _entry("Laplace", "mu b"),
    basic.LogNormalRV: _entry("LogNormal", "mu sigma"),
    basic.MultinomialRV: _entry("Multinomial", "n p", 0, 1),
    basic.MvNormalRV: _entry("MvNormal", "mu cov", 1, 2),
    basic.NegBinomialRV: _entry("NegativeBinomial", "n p"),
    basic.NormalRV: _entry("Normal", "mu sigma"),
    basic.ParetoRV: _entry("Pareto", "alpha m"),
    basic.PoissonRV: _entry("Poisson", "mu"),
    basic.StudentTRV: _entry("StudentT", "nu mu sigma"),
    basic.UniformRV: _entry("Uniform", "lower upper"),
    continuous.BetaClippedRV: _entry("Beta", "alpha beta"),
    continuous.FlatRV: FLAT,
    continuous.HalfCauchyRV: _entry("HalfCauchy", "beta"),
    continuous.HalfFlatRV: _entry("HalfFlat"),
    continuous.WeibullBetaRV: _entry("Weibull", "alpha beta"),
    counted.CountedMvNormalRV: _entry("MvNormal", "mu cov count", 1, 2, 0),
    counted.CountedNormalRV: _entry("Normal", "mu sigma count"),
    discrete.DiscreteUniformRV: _entry("DiscreteUniform", "lower upper"),
    hurdle.HurdleGammaRV: _entry("Hurdle", "psi alpha scale"),
    hurdle.HurdleLogNormalRV: _entry("Hurdle", "psi mu sigma"),
    hurdle.HurdleNegBinomialRV: _entry("Hurdle", "psi n p"),
    hurdle.HurdlePoissonRV: _entry("Hurdle", "psi mu"),
    multivariate.WishartRV: _entry("Wishart", "nu scale_chol", 0, 2),
    wishart.BatchedWishartRV: _entry("Wishart", "nu scale_chol", 0, 2),
}

_MODULES = ("pymc.distributions", "pytensor.tensor.random")
# `generators` lists those of these that can be drawn, and `coordinates` those with atoms.
_NAMES = """
    AsymmetricLaplace AutoRegressive Bernoulli Beta BetaBinomial BetaClipped Binomial CAR
    Categorical Cauchy Censored ChoiceWithoutReplacement DiracDelta Dirichlet DirichletMultinomial
    DiscreteUniform DiscreteWeibull EulerMaruyama ExGaussian Exponential Flat GARCH11 Gamma GenGamma
    Geometric Gumbel HalfCauchy HalfFlat HalfNormal HalfStudentT Hurdle HyperGeometric ICAR Integers
    Interpolated InvGamma KroneckerNormal Kumaraswamy Laplace LKJCholeskyCov LKJCorr Logistic
    LogNormal MatrixNormal Mixture Moyal Multinomial MvNormal MvStudentT NegBinomial Normal Pareto
    PartialObserved Permutation Poisson PolyaGamma PrecisionMvNormal RandomWalk Rice SkewNormal
    SkewStudentT StickBreakingWeights StudentT Triangular Truncated TruncatedNormal TruncExponential
    Uniform VonMises Wald Weibull WeibullBeta Wishart ZeroSumNormal
"""
_REVIEWED = frozenset(_NAMES.split())


def distribution_of(op: Any) -> Distribution | None:
    if type(op) is multivariate.ZeroSumNormalRV:
        return _entry("ZeroSumNormal", "sigma support_shape", op.ndim_supp, 1)
    return _BY_OP.get(type(op))


def display_name(op: Any) -> str:
    known = distribution_of(op)
    return known.name if known else class_name(type(op))


def is_builtin(op: Any) -> bool:
    """Whether the op is one of PyMC's own distributions, rather than a user's code."""
    return type(op).__module__.startswith(_MODULES) and class_name(type(op)) in _REVIEWED


def is_new(cls: type) -> bool:
    """Whether it is a distribution that PyMC has added since `_REVIEWED` was written."""
    is_library = cls.__module__.startswith(_MODULES) and issubclass(cls, RNGConsumerOp)
    return is_library and class_name(cls) not in _REVIEWED
