"""The elementwise marginal posterior of one free variable."""

import numpy as np

from conjmc.errors import NotConjugateError
from conjmc.families.base import Frozen
from conjmc.families.fixed import reshaped
from conjmc.families.vectors import student_t
from conjmc.forms.affine import Affine
from conjmc.graph.model import Variable
from conjmc.planning.plan import Plan
from conjmc.results import gaussian, predictive


def of_variable(plan: Plan, variable: Variable) -> Frozen:
    closed_form, name = plan.closed_form, variable.name
    assert closed_form is not None
    form = closed_form.forms.get(name)
    if isinstance(form, Affine):
        joint = gaussian.distribution(closed_form, form, form.shape, False, None)
        frozen = student_t(joint.df, joint.loc[..., 0], np.sqrt(joint.shape[..., 0, 0]))
    elif form is not None:
        frozen = closed_form.families[name].marginals()
    else:
        frozen = predictive.of_variable(plan.graph, closed_form, name)
        if variable.support_ndim and not hasattr(frozen, "marginals"):
            raise NotConjugateError(f"the marginals of `{name}` have no closed form; use `sample`")
        frozen = frozen.marginals() if variable.support_ndim else frozen
    return reshaped(frozen, lambda x: x.transpose(variable.axes), plan.any_point[name].shape)
