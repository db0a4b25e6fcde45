"""Normal densities whose normaliser counts any number of times.

A few such rows, taken from a QR factor, have the likelihood of all the rows behind it.
"""

from typing import Any

import pymc as pm
from pytensor.tensor.random.op import RandomVariable

from conjmc.graph.compat import logprob
from conjmc.graph.walk import Symbol


class CountedNormalRV(RandomVariable):  # type: ignore[misc]
    name, signature, dtype = "counted_normal", "(),(),()->()", "float64"


class CountedMvNormalRV(RandomVariable):  # type: ignore[misc]
    name, signature, dtype = "counted_mvnormal", "(n),(n,n),()->(n)", "float64"


def _log_density(op: Any, values: tuple[Symbol], *inputs: Symbol, **_: Any) -> Symbol:
    (value,), (mu, scale, count) = values, inputs[2:]
    density = pm.MvNormal.logp if op.ndim_supp else pm.Normal.logp
    origin = value.zeros_like()
    return density(value, mu, scale) + (count - 1) * density(origin, origin, scale)


logprob.register(CountedNormalRV, _log_density)
logprob.register(CountedMvNormalRV, _log_density)
