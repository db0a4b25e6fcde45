"""The joint density of two elements: from the closed form if it has one, else from draws."""

from dataclasses import dataclass

import numpy as np

from conjmc.eliminate.closed_form import ClosedForm
from conjmc.families.base import Frozen
from conjmc.families.beta import Beta
from conjmc.families.dirichlet import Dirichlet
from conjmc.families.fixed import reshaped
from conjmc.families.gamma import Gamma
from conjmc.families.vectors import MultivariateT
from conjmc.forms.affine import Affine, concatenate
from conjmc.gaussian.block import MixedScales
from conjmc.numerics.arrays import Array, flat_indices
from conjmc.plots import surfaces
from conjmc.plots.internals import plan_of
from conjmc.plots.model_fit import Solved, Source
from conjmc.plots.selection import Selection
from conjmc.plots.surfaces import Surface
from conjmc.results import gaussian

type Pair = tuple[Selection, Selection]


@dataclass(frozen=True)
class _Element:
    """An element of a variable in closed form.

    Attributes
    ----------
    at
        Its index, in the order of axes of the variable's symbol.
    slot
        Its own slot; for a Gaussian, that of the precision that it scales with, or 0 for none.
    wishart
        Whether it is a Gaussian whose precision is a Wishart matrix.
    """

    name: str
    at: tuple[int, ...]
    marginal: Frozen
    slot: int
    wishart: bool = False


def joint_surface(source: Source, pair: Pair, mass: float) -> Surface | None:
    """The joint density of two single elements; None if they lie on a line."""
    with np.errstate(all="ignore"):
        if isinstance(source, Solved) and (exact := _exact(source, pair)):
            return exact
        return surfaces.estimated(np.array([source.drawn(x).draws[:, 0] for x in pair]), mass)


def _exact(source: Solved, pair: Pair) -> Surface | None:
    closed_form = plan_of(source.posterior).closed_form
    first, second = (_element(source, selection) for selection in pair)
    if first is None or second is None:
        return None
    families = [closed_form.families.get(x.name) for x in (first, second)]
    same_vector = first.name == second.name and first.at[:-1] == second.at[:-1]
    if first.wishart or second.wishart:
        return _gaussian(closed_form, first, second) if same_vector else None
    if isinstance(families[0], Dirichlet) and same_vector:
        a, chosen = families[0].a[first.at[:-1]], [first.at[-1], second.at[-1]]
        rest = np.delete(a, chosen).sum()
        return surfaces.dirichlet(np.append(a[chosen], rest)) if rest else None
    # A Gaussian block ties together only what scales with one precision.
    if first.slot != second.slot:
        return surfaces.independent(first.marginal, second.marginal)
    if isinstance(families[1], Gamma):
        return _normal_gamma(first, second, families[1])
    if isinstance(families[0], Gamma):
        return _normal_gamma(second, first, families[0]).swapped()
    return _gaussian(closed_form, first, second) if families == [None, None] else None


def _element(source: Solved, selection: Selection) -> _Element | None:
    closed_form, name = plan_of(source.posterior).closed_form, selection.name
    if name not in closed_form.forms:
        return None
    form = closed_form.forms[name]
    places = source.graph.variables[name].to_user_axes(flat_indices(form.shape))
    place = int(places.flat[selection.places[0]])
    at = tuple(map(int, np.unravel_index(place, form.shape)))
    whole = source.posterior[name]
    marginal = reshaped(whole, lambda x: x.ravel()[selection.places[0]], places.shape)
    if isinstance(closed_form.families.get(name), Beta | Gamma | Dirichlet):
        return _Element(name, at, marginal, closed_form.slots.span(name).start + place)
    for group in closed_form.groups:
        if name in group.forms:
            block, row = group.block, group.local(_form_at(closed_form, name, at).rows())
            slots = np.unique(block.slot[row.nonzero()[1] // block.columns.shape[1]])
            if len(slots) == 1:
                return _Element(name, at, marginal, int(slots[0]), block.wishart)
    return None


def _form_at(closed_form: ClosedForm, name: str, at: tuple[int, ...]) -> Affine:
    form = closed_form.forms[name]
    assert isinstance(form, Affine)
    return form.rearranged(lambda x: np.atleast_1d(x[at]))


def _gaussian(closed_form: ClosedForm, first: _Element, second: _Element) -> Surface | None:
    """A bivariate t. A Wishart precision integrates out only of a whole vector."""
    if first.wishart:
        form = _form_at(closed_form, first.name, first.at[:-1])
        chosen = [first.at[-1], second.at[-1]]
    else:
        form = concatenate([_form_at(closed_form, x.name, x.at) for x in (first, second)])
        chosen = [0, 1]
    try:
        joint: MultivariateT = gaussian.joint(closed_form, form, vector=True)
    except MixedScales:
        return None
    shape: Array = joint.shape[np.ix_(chosen, chosen)]
    return surfaces.bivariate_t(float(joint.df), joint.loc[chosen], shape)


def _normal_gamma(normal: _Element, scale: _Element, family: Gamma) -> Surface:
    # The Normal's marginal is a t, whose squared scale is the variance times beta / alpha.
    _, loc, t_scale = normal.marginal.args
    variance = t_scale**2 * family.alpha[scale.at] / family.beta[scale.at]
    return surfaces.normal_given_scale(loc, variance, scale.marginal, 1 if family.inverse else -1)
