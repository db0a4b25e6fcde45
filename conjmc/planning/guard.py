"""Checks a closed form against PyMC's own log density."""

import numpy as np
import pytensor

from conjmc.errors import Refused, quoted
from conjmc.graph.density import Density
from conjmc.graph.model import ModelGraph
from conjmc.planning.closed_form import ClosedForm
from conjmc.planning.elimination import naming

_PROBES = 2


def check(graph: ModelGraph, closed_form: ClosedForm) -> None:
    """Bayes' rule: prior times likelihood equals evidence times posterior, at any point."""
    variables = [
        variable
        for variable in graph.variables.values()
        if variable.node and (variable.observed or variable.name in closed_form.forms)
    ]
    densities = [Density(variable, graph) for variable in variables]
    # PyMC's densities hold their constants at this precision.
    relative = max(1e-9, 16 * float(np.finfo(pytensor.config.floatX).eps))
    rng = np.random.default_rng(0)
    for _ in range(_PROBES):
        probe = closed_form.probe(rng)
        evaluate = graph.evaluator(probe.point)
        log_joint = size = 0.0
        for variable, density in zip(variables, densities, strict=True):
            with naming(variable):
                [value] = evaluate([variable.value if variable.observed else variable.symbol])
                if not value.size:
                    continue
                try:
                    for terms in density.log_terms(value, evaluate(density.inputs)):
                        log_joint += terms.sum()
                        size += np.abs(terms).sum()
                except np.linalg.LinAlgError:  # at the probe, so no fault of the input
                    log_joint = np.nan
        gap = log_joint - closed_form.log_evidence - probe.log_density
        if not (np.isfinite(gap) and abs(gap) <= 1e-6 + relative * size + probe.rounding):
            raise Refused(
                closed_form.forms,
                f"The closed form for {quoted(closed_form.forms)} differs from PyMC's log density "
                f"by {gap:.3g} at a test point, so it is not used",
            )
