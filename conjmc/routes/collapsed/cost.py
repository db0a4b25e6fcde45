"""Refuses, before any search, a remainder that NUTS would sample sooner."""

from conjmc import limits
from conjmc.eliminate.remainder import Marginalised
from conjmc.errors import Kind, Refused, quoted
from conjmc.graph.dependence import has_hidden_layer, has_product
from conjmc.graph.read.multimodality import is_signed


def require_affordable(part: Marginalised) -> None:
    """NUTS has gradients, so with many rows and many unknowns it is the quicker."""
    marginal = part.cases[0].marginal
    evaluations = limits.SMALL_EVALUATIONS + limits.SMALL_EVALUATIONS_PER_PAIR * part.dimension**2
    work = evaluations * (marginal.work + limits.LOOP_WORK * marginal.loops)
    of_nuts: float = limits.NUTS_EVALUATIONS * marginal.work
    if part.integrated:  # then our density may be far cheaper than a pass over the data
        of_nuts = max(of_nuts, limits.NUTS_WORK_PER_INPUT * part.graph.input_size)
    times = work / (limits.NUTS_START_WORK + of_nuts)
    if times > limits.INDEPENDENCE_GAIN:
        raise Refused(
            part.remainder,
            f"Proposing the {part.dimension} unknowns of {quoted(part.remainder)} at once would "
            f"take about {times:,.1f} times the work of NUTS on this much data, and the limit is "
            f"{limits.INDEPENDENCE_GAIN} times",
            kind=Kind.TOO_EXPENSIVE,
        )


def require_no_mirror_images(part: Marginalised) -> None:
    """k factors or hidden units have up to 2^k k!, on curved ridges, and each needs a proposal."""
    graph, marginal = part.graph, part.cases[0].marginal
    shapes = {name: form.shape for name, form in marginal.conjugate.forms.items()}
    shapes |= {axis.variable.name: axis.shape for axis in marginal.coordinates.axes}
    signed = [variable for variable in graph.free if is_signed(graph, variable)]
    matrices = [v for v in signed if sum(n > 1 for n in shapes[v.name]) > 1]
    symbols = [x for variable in graph.observed for x in variable.inputs]
    if len(matrices) > 1 and has_product(graph, symbols, matrices):
        cause = f"A product of the matrices {quoted(v.name for v in matrices)}"
    elif layers := [v.name for v in matrices if has_hidden_layer(graph, symbols, v, signed)]:
        cause = f"The hidden layer of {quoted(layers)}"
    else:
        return
    raise Refused(
        part.remainder,
        f"{cause} has many mirror images, which the collapsed sampler covers for up to "
        f"{limits.MAX_UNSCREENED} unknowns, not {part.dimension}",
        kind=Kind.TOO_EXPENSIVE,
    )
