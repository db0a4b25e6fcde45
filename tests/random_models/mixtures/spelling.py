"""The ways to write one mixture in PyMC."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms

IMPLICIT, EXPLICIT, BINARY = ("batch", "list"), ("index",), ("switch", "blend")


@dataclass
class Spelling:
    """`owners` has each row's label. If `is_apart`, each component has variables of its own."""

    kind: str
    owners: np.ndarray
    is_apart: bool = False
    ordered: str = ""

    def begin(self, weights, components):
        self._weights, self._components, count = weights, components, int(self.owners.max()) + 1
        if self.kind in BINARY:
            z = pm.Bernoulli("z", weights[1], shape=count)
        elif self.kind in EXPLICIT:
            z = pm.Categorical("z", weights, shape=count)
        else:
            return
        self._labels = z if count == len(self.owners) else z[self.owners]

    def variable(self, name, kind, count, **parameters):
        """One for each component, along a first axis; or a single number that they share."""

        def one(name, k):
            own = {key: x[k] if np.ndim(x) else x for key, x in parameters.items()}
            return getattr(pm, kind)(name, **own)

        if count == 1:
            return one(name, 0)
        if name == self.ordered:
            return getattr(pm, kind)(name, **parameters, transform=transforms.ordered)
        if self.is_apart:
            return pt.stack([one(f"{name}_{k}", k) for k in range(count)])
        return getattr(pm, kind)(name, **parameters)

    def observe(self, name, dist, parameters, y):
        """`parameters` takes a function that picks components, and one that lays out covariates."""
        if self.kind == "batch":
            parts = dist.dist(**parameters(lambda x: x, lambda x: x[:, None]))
        elif self.kind == "list":
            picks = [lambda x, k=k: x[k] for k in range(self._components)]
            parts = [dist.dist(**parameters(pick, lambda x: x)) for pick in picks]
        else:
            return dist(name, **parameters(self._pick, lambda x: x), observed=y)
        return pm.Mixture(name, self._weights, parts, observed=y)

    def _pick(self, x):
        if self.kind == "index":
            return x[self._labels]
        z = self._labels[(slice(None), *[None] * (x.ndim - 1))]
        return pt.switch(z, x[1], x[0]) if self.kind == "switch" else z * x[1] + (1 - z) * x[0]


def gathered(posterior):
    """Each variable with a first axis of draws, and those of single components stacked."""
    draws = {k: x.values.reshape(-1, *x.shape[2:]) for k, x in posterior.data_vars.items()}
    for stem in {name[:-2] for name in draws if name.endswith("_0")}:
        draws[stem] = np.stack([draws[k] for k in sorted(draws) if k[:-2] == stem], 1)
    return draws
