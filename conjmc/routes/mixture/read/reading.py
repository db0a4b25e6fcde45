"""Finds which parameters are conjugate given the labels and each other, and records their messages.

The others are the remainder, as in any elimination. A positive variable with a prior of any kind
still gets a slot if the likelihood is of the Gamma's shape in it, or in its inverse square.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import walk

from conjmc import limits
from conjmc.eliminate import gaussian_terms, inputs, messages
from conjmc.eliminate.conjugate import Conjugate
from conjmc.eliminate.elimination import Elimination, naming
from conjmc.eliminate.marginal import Marginal
from conjmc.eliminate.parsed import ParsedVariable
from conjmc.eliminate.remainder import to_demote, with_parents
from conjmc.errors import Kind, Refused, quoted
from conjmc.families.base import Accepts
from conjmc.families.likelihoods import LIKELIHOODS, Likelihood, Role
from conjmc.families.priors import PRIORS
from conjmc.families.stick_breaking import GibbsFamily, StickBreaking
from conjmc.forms import algebra
from conjmc.forms.affine import Affine
from conjmc.forms.algebra import Value
from conjmc.forms.base import Form, Unsupported
from conjmc.forms.calculus import Function
from conjmc.forms.expression import call, leaf, of
from conjmc.forms.scaled import Scaled
from conjmc.graph.compat import logprob
from conjmc.graph.density.coordinates import Coordinates, can_remain, may_have_atoms
from conjmc.graph.density.transforms import is_positive
from conjmc.graph.density.variable import Density
from conjmc.graph.distributions import is_builtin
from conjmc.graph.evaluate.interpreter import core_op
from conjmc.graph.model import Variable
from conjmc.graph.read.givens import Deferred
from conjmc.graph.read.likelihoods import pymc_formula
from conjmc.graph.walk import Symbol
from conjmc.numerics.arrays import Array, Shape
from conjmc.routes.mixture.read import gaps
from conjmc.routes.mixture.read.features import Feature, Recorder
from conjmc.routes.mixture.read.labels import Case, Labels

_NORMALS = ("Normal", "LogNormal", "MvNormal")
_STICKS = "StickBreakingWeights"


@dataclass(frozen=True)
class Power:
    """A positive variable whose slot holds it to this `exponent`, and its prior in the log of that.

    The prior has the Jacobian.
    """

    exponent: float
    log_prior: Function


class Reading(Elimination):
    """One pass over the parameters' priors, and then over the cases.

    Attributes
    ----------
    families
        The prior of each conjugate variable, from the given values or None.
    powers, gaussians
        The other variables with slots, and the form of those with unknowns.
    margins, cells
        Of the vectors with gaps: their precisions, and a row of their values for each label.
    """

    slots = Recorder

    def __init__(
        self,
        labels: Labels,
        shapes: Mapping[str, Shape],
        remainder: Mapping[str, Array],
        centres: Mapping[str, Array],
    ) -> None:
        self._all_shapes, self._centres, self._deviations = shapes, centres, _deviations(labels)
        self.families: dict[str, Callable[[Array | None], GibbsFamily | None]] = {}
        self.varying, self.exponents = set[str](), dict[str, float]()
        self.powers, self.gaussians = dict[str, Power](), dict[str, Affine]()
        self.margins, self._label_count = list[gaps.Margins](), labels.count
        self.cells: Array | None = None
        names = {variable.name for variable in labels.rest.free}
        super().__init__(labels.rest, names - remainder.keys(), remainder)
        assert isinstance(self._slots, Recorder)
        self.recorder = self._slots
        self.recorder.expect(labels.count)
        for case in labels.cases if not self.refusals else ():
            try:
                with naming(case.variable):
                    self._visit_case(case)
            except Refused as refused:
                self.refusals.setdefault(case.variable.name, refused.refusal)

    def finish(self, sources: Sequence[Array] = ()) -> Conjugate:
        """Nothing is integrated out: this only computes the given values."""
        return Conjugate({}, [], [], {}, self._slots)

    def _declare(self, parsed: ParsedVariable) -> None:
        variable, name = parsed.variable, parsed.variable.name
        self.shapes[name] = shape = self._all_shapes[name]
        is_deviation = name in self._deviations
        if variable.kind in ("Normal", "MvNormal"):
            form = self._unknowns.declare(name, shape, 0)
            self.gaussians[name] = form = dataclasses.replace(
                form, offset=self._centres.get(name, form.offset)
            )
            self._absorb_gaussian(parsed, self._define(variable, form))
        elif variable.label == _STICKS:
            self._declare_sticks(variable, shape)
        elif _is_conjugate(parsed) and not is_deviation:
            super()._declare(parsed)
            self.families[name] = self._priors[name].at
            self.varying |= {name} if self._priors[name].varies else set()
            self.exponents[name] = -1.0 if variable.kind == "InverseGamma" else 1.0
        else:
            self._declare_power(variable, shape, -2.0 if is_deviation else 1.0)

    def _declare_sticks(self, variable: Variable, shape: Shape) -> None:
        [alpha] = self._read(variable.op.dist_params(variable.node)[:1])
        if isinstance(alpha, Deferred):
            alpha = alpha.givens.cut(alpha)
            self.varying.add(variable.name)
        elif isinstance(alpha, Form):
            raise Refused(alpha.names, f"The `alpha` of `{variable.name}` is not conjugate")

        def prior(givens: Array | None) -> StickBreaking:
            if givens is None:
                return StickBreaking.of(alpha, shape)
            each = alpha.values(givens).reshape(
                -1, *[1] * (len(shape) - 1 - len(alpha.shape)), *alpha.shape
            )
            return StickBreaking.of(each, (len(each), *shape))

        self.families[variable.name], self.exponents[variable.name] = prior, 1.0
        self._define(variable, self._slots.declare(variable.name, Accepts.SIMPLEX, shape))

    def _declare_power(self, variable: Variable, shape: Shape, exponent: float) -> None:
        name = variable.name
        refusal = Refused([name], f"The {variable.label} prior of `{name}` is not conjugate")
        if variable.parents or variable.support_ndim or not is_positive(variable.symbol):
            raise refusal
        parameters = map(of, self._read(variable.op.dist_params(variable.node)))
        log_value = leaf(0) * (1 / exponent)
        try:
            logp, conditions = pymc_formula(
                logprob, variable.node, [call("exp", log_value), *parameters]
            )
        except (Unsupported, NotImplementedError, TypeError):
            raise refusal from None
        log_jacobian = log_value - np.log(abs(exponent))
        self.powers[name] = Power(exponent, Function([logp + conditions + log_jacobian]))
        self.exponents[name] = exponent
        slots = self._slots.declare(name, Accepts.RATE, shape)
        self._define(variable, algebra.power(slots, 1 / exponent) if exponent != 1 else slots)

    def _reduce(self, parsed: ParsedVariable, y: Array) -> bool:
        return False

    def _absorb_gaussian(self, parsed: ParsedVariable, value: Value) -> None:
        assert isinstance(self._slots, Recorder)
        value = self._read.resolve(value, True)
        self._slots.add_squares(*gaussian_terms.residuals(parsed, value, self._slots))

    def _visit_case(self, case: Case) -> None:
        variable, recorder = case.variable, self.recorder
        recorder.owners_now, recorder.value = case.owners, case.value
        evaluate = self._graph.evaluator()
        [y] = evaluate([variable.value])
        if not variable.parents and (variable.distribution or is_builtin(variable.op)):
            terms = Density(variable, self._graph).terms(y, evaluate)
            recorder.add_constant(terms, case.owners.shape)
            return
        if self._absorb_with_gaps(case, y):
            return
        parsed = ParsedVariable.of(self._graph, variable, self._read)
        likelihood = LIKELIHOODS.get(variable.kind or "")
        if not (likelihood or variable.kind in _NORMALS):
            raise self._refuse(variable, f"{variable.label} components have no conjugate prior")
        inputs.check_parameters(parsed)
        try:
            batch = parsed.batch_shape()
        except Unsupported:  # an opaque parameter, which is refused next
            batch = ()
        try:
            if np.broadcast_shapes(batch, case.owners.shape) != case.owners.shape:
                raise Unsupported("parameters of another shape than its data")
            if variable.kind in _NORMALS:
                self._absorb_gaussian(parsed, y)
            elif likelihood and likelihood.role is not Role.POSITIVE and self._is_given(parsed):
                self._absorb_given(parsed, likelihood, y)
            else:
                assert likelihood is not None
                messages.absorb_whole(parsed, likelihood, y, recorder)
        except Unsupported as error:
            raise self._refuse(variable, f"has {error}") from None

    def _absorb_with_gaps(self, case: Case, y: Array) -> bool:
        if (masked := gaps.read_mask(self._graph, case.variable)) is None:
            return False
        whole = ParsedVariable.of(self._graph, masked.whole, self._read)
        try:
            if (margins := gaps.absorb(masked, whole, y, self.recorder)) is None:
                return False
        except Unsupported as error:
            raise self._refuse(case.variable, f"has {error}") from None
        self.margins.append(margins)
        self.cells = np.full((self._label_count + 1, y.shape[-1]), np.nan)  # the last is no one's
        self.cells[case.owners] = np.where(masked.seen, y, np.nan)
        return True

    def _is_given(self, parsed: ParsedVariable) -> bool:
        return isinstance(parsed.parameters["p"], Deferred)

    def _absorb_given(self, parsed: ParsedVariable, likelihood: Likelihood, y: Array) -> None:
        """Data on probabilities that are functions of the remainder alone."""
        parsed.require_constant("p")
        p = self._read.resolve(whole := parsed.parameters["p"])
        if not (isinstance(p, Scaled) and np.all(p.constant() == 1)):
            p = whole.givens.cut(whole)
        key, term = np.broadcast_to(p.key, p.shape), likelihood.term(1.0 * y, **parsed.constants)
        self._slots.given.require_positive(key)
        if likelihood.by_category:
            table = np.broadcast_to(key, (*y.shape, key.shape[-1]))
            key = np.take_along_axis(table, y[..., None], -1)[..., 0]
        self.recorder.add_constant(term.constant, y.shape)
        self.recorder.record(Feature.LOG_GIVEN, term.log, y.shape, key=key)
        self.recorder.record(Feature.LOG_GIVEN_COMPLEMENT, term.log_complement, y.shape, key=key)
        if likelihood.role is Role.PROBABILITY:
            self._slots.given.require_positive(self.tape.apply(lambda g: 1 - g, key))

    def _refuse(self, variable: Variable, what: str) -> Refused:
        """Whatever else is moved to the remainder."""
        return Refused([], f"`{variable.name}`: {what}", kind=Kind.UNSUPPORTED)


def read_conjugate(
    labels: Labels, shapes: Mapping[str, Shape], centres: Mapping[str, Array]
) -> tuple[Reading, Marginal]:
    """Move parameters to the remainder until the rest are conjugate. May refuse."""
    graph = labels.rest
    shapes = {variable.name: shapes[variable.name] for variable in graph.free}
    remainder = set[str]().union(*(potential.parents for potential in graph.potentials.values()))
    remainder |= {v.name for v in graph.free if v.obstacle or not _may_be_conjugate(v)}
    whole = dataclasses.replace(
        graph, variables={**graph.variables, **{x.variable.name: x.variable for x in labels.cases}}
    )
    while True:
        remainder = with_parents(graph, remainder)
        staying = [variable for variable in graph.free if variable.name in remainder]
        if unusable := [v.name for v in staying if not can_remain(v) or may_have_atoms(graph, v)]:
            reason = f"The prior of {quoted(unusable)} cannot be followed"
            raise Refused(unusable, reason, kind=Kind.UNSUPPORTED)
        coordinates = Coordinates(graph, [variable.name for variable in staying], shapes)
        if coordinates.dimension > limits.MAX_MIXTURE_REMAINDER:
            raise Refused(
                remainder,
                f"{quoted(remainder)} have {coordinates.dimension:,} unknowns that are not "
                f"conjugate given the labels, and the limit is {limits.MAX_MIXTURE_REMAINDER}",
                kind=Kind.TOO_MANY_UNKNOWNS,
            )
        reading = Reading(labels, shapes, coordinates.values(coordinates.any_point), centres)
        if not reading.refusals:
            return reading, Marginal(graph, coordinates, reading)
        for refusal in reading.refusals.values():
            if not refusal.variables:
                raise Refused(remainder or labels.explicit, refusal.reason, kind=refusal.kind)
        remainder |= to_demote(whole, reading.refusals, remainder, shapes)


def _may_be_conjugate(variable: Variable) -> bool:
    if variable.kind in ("Normal", "MvNormal", *PRIORS) or variable.label == _STICKS:
        return bool(variable.distribution or is_builtin(variable.op))
    is_plain = not (variable.parents or variable.support_ndim) and is_builtin(variable.op)
    return (
        is_plain and variable.label not in ("Truncated", "Mixture") and is_positive(variable.symbol)
    )


def _is_conjugate(parsed: ParsedVariable) -> bool:
    if parsed.variable.kind != "Uniform":
        return parsed.variable.kind in PRIORS
    bounds = parsed.constants
    return (
        len(bounds) == 2
        and PRIORS["Uniform"].build((), **{k: x.max() for k, x in bounds.items()}) is not None
    )


def _deviations(labels: Labels) -> Set[str]:
    """The variables that are, up to a factor, the standard deviation of some Normal."""

    def expand(symbol: Symbol) -> Sequence[Symbol]:
        node = None if symbol in labels.rest.symbols else symbol.owner
        is_power = node and isinstance(core_op(node.op), ps.Pow | ps.Sqrt | ps.Reciprocal | ps.Sign)
        return node.inputs if node and not is_power else ()

    variables = [*labels.rest.variables.values(), *(case.variable for case in labels.cases)]
    normal = (v for v in variables if v.kind in ("Normal", "LogNormal", "HalfNormal"))
    reached = set(walk([variable.parameters["sigma"] for variable in normal], expand))
    return {variable.name for variable in labels.rest.free if variable.symbol in reached}
