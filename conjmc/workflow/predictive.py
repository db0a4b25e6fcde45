"""Prior and posterior predictive draws, and those of any symbols."""

import logging
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.sampling import forward
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from conjmc.errors import Refused
from conjmc.graph.read.pymc_model import model_in_context
from conjmc.options import check_counts, generator
from conjmc.results.tree import Labels, library_attrs
from conjmc.routes.pymc.handover import call_pymc, stands_for
from conjmc.workflow.evaluation import refusing, unsupported
from conjmc.workflow.trace import Trace, evaluate_in_model, hand_over, require_defaults
from conjmc.workflow.volatility import Volatility

_log = logging.getLogger("conjmc")
_DRAWN_GROUPS = {"prior", "prior_predictive", "posterior_predictive", "predictions"}
_CALLER = 4  # the stack level of the user's line, from a helper of these functions


@stands_for(forward.sample_prior_predictive)
def sample_prior_predictive(
    draws: int = 500,
    model: Any = None,
    var_names: Iterable[str] | None = None,
    random_seed: Any = None,
    return_inferencedata: bool = True,
    idata_kwargs: Mapping[str, Any] | None = None,
    backend: str | None = None,
    compile_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """`pm.sample_prior_predictive`, with its keywords and its result, and nothing compiled.

    What conjmc cannot draw goes to PyMC, as does a call with `backend` or `compile_kwargs`.

    Examples
    --------
    >>> with pm.Model():
    ...     y = pm.Poisson("y", pm.Gamma("rate", 2, 1), observed=[3, 1, 4])
    ...     prior = sample_prior_predictive(random_seed=0)
    >>> prior["prior_predictive"]["y"].shape
    (1, 500, 3)
    """
    check_counts(1, draws=draws)
    model, seed = model_in_context(model), _seed(random_seed)
    every = [symbol.name for symbol in (*model.basic_RVs, *model.deterministics)]
    names = every if var_names is None else list(var_names)
    compiling = {"backend": backend, "compile_kwargs": compile_kwargs}
    try:
        require_defaults(compiling)
        if not names or any(name not in model or name.endswith("__") for name in names):
            raise unsupported("`var_names` are not the model's")
        outputs = {name: model[name] for name in names}
        drawn = evaluate_in_model(outputs, {}, int(draws), seed)
    except Refused as refused:
        names_or_all = None if var_names is None else names
        given = draws, model, names_or_all, random_seed, return_inferencedata, idata_kwargs
        return hand_over("sample_prior_predictive", refused, *given, **compiling)
    resampled = set(model.basic_RVs).intersection(ancestors(outputs.values()))
    _report(model, sorted(symbol.name for symbol in resampled))
    if not return_inferencedata:
        return drawn
    return _signed(pm.to_inference_data(prior=drawn, **_layout(model, idata_kwargs)))


@stands_for(forward.sample_posterior_predictive)
def sample_posterior_predictive(
    trace: Any,
    model: Any = None,
    *,
    var_names: str | Iterable[str] | None = None,
    sample_vars: str | Iterable[str] | None = None,
    freeze_vars: str | Iterable[str] | None = None,
    sample_dims: Sequence[str] | None = None,
    random_seed: Any = None,
    progressbar: Any = True,
    return_inferencedata: bool = True,
    extend_inferencedata: bool = False,
    predictions: bool = False,
    idata_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """`pm.sample_posterior_predictive`, with its keywords and its result, and nothing compiled.

    As there, a free variable that `trace` lacks is drawn from its prior, and a Deterministic is
    computed again only if what it rests on has changed. What conjmc cannot draw goes to PyMC, as
    does a call with `backend` or `compile_kwargs`.

    Examples
    --------
    >>> import conjmc
    >>> with pm.Model():
    ...     hours = pm.Data("hours", [1.0, 2.0, 2.0])
    ...     rate = pm.Gamma("rate", 2, 1)
    ...     y = pm.Poisson("y", rate * hours, observed=[3, 1, 4], shape=hours.shape)
    ...     idata = conjmc.sample(quiet=True)
    ...     pm.set_data({"hours": [10.0]})
    ...     new = sample_posterior_predictive(idata, predictions=True)
    >>> new["predictions"]["y"].shape
    (4, 1000, 1)
    """
    model, seed = model_in_context(model), _seed(random_seed)
    given = {"var_names": var_names, "sample_vars": sample_vars, "freeze_vars": freeze_vars}
    names = {key: _listed(value) for key, value in given.items()}
    idata = trace if isinstance(trace, xr.DataTree) else None
    dims = ["chain", "draw"] if sample_dims is None else list(sample_dims)
    try:
        with refusing():
            require_defaults({key: x for key, x in kwargs.items() if key != "progressbar_theme"})
            posterior = trace if idata is None else idata.children.get("posterior", idata)
            stored = Trace(posterior, dims)
            found = Volatility.of(model, stored.dataset, idata, **names)
            copied = {x.name: stored[x.name].copy() for x in found.outputs if x in found.kept}
            kept = {symbol: stored.values_of(symbol) for symbol in found.kept}
        outputs = {x.name: x for x in found.outputs if x not in found.kept}
        drawn = stored.unstacked(evaluate_in_model(outputs, kept, stored.count, seed) | copied)
    except Refused as refused:
        kwargs |= names | {
            "sample_dims": sample_dims,
            "random_seed": random_seed,
            "progressbar": progressbar,
            "return_inferencedata": return_inferencedata,
            "extend_inferencedata": extend_inferencedata,
            "predictions": predictions,
            "idata_kwargs": idata_kwargs,
        }
        return hand_over("sample_posterior_predictive", refused, trace, model, **kwargs)
    _report(model, found.resampled)
    if not return_inferencedata:
        return drawn
    layout = {"sample_dims": dims} | _layout(model, idata_kwargs, stored.coords)
    if not predictions:
        result = _signed(pm.to_inference_data(posterior_predictive=drawn, **layout))
        return _extended(idata, result) if extend_inferencedata and idata is not None else result
    if extend_inferencedata:
        layout = {"idata_orig": idata, "inplace": True} | layout
    return _signed(pm.predictions_to_inference_data(drawn, **layout), {"predictions"})


def draw(vars: Any, draws: int = 1, random_seed: Any = None, **kwargs: Any) -> Any:
    """`pm.draw`, with nothing compiled. Bambi predicts a response with it."""
    is_list = isinstance(vars, list | tuple)
    outputs = {str(i): x for i, x in enumerate(vars if is_list else [vars])}
    try:
        with refusing():
            require_defaults(kwargs)
            check_counts(1, draws=draws)
            if not (outputs and all(isinstance(x, TensorVariable) for x in outputs.values())):
                raise unsupported("`vars` are not tensors")
            seed = _seed(random_seed)
        drawn = evaluate_in_model(outputs, {}, int(draws), seed)
    except Refused:  # in silence, as it may be called in a loop
        return call_pymc("draw", vars, draws, random_seed, **kwargs)
    arrays = [x[0, ...] if draws == 1 else x for x in drawn.values()]
    return arrays if is_list else arrays[0]


def _listed(names: str | Iterable[str] | None) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _seed(random_seed: Any) -> np.random.SeedSequence:
    """As in PyMC, a generator is advanced. The stream is not the one that `sample` makes of it."""
    is_generator = isinstance(random_seed, np.random.Generator | np.random.RandomState)
    rng = np.random.default_rng(random_seed) if is_generator else generator(random_seed)
    return np.random.SeedSequence(rng.integers(2**63, size=2).tolist())


def _layout(
    model: Any, idata_kwargs: Mapping[str, Any] | None, coords: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The keywords of PyMC's converter."""
    layout = {"model": model, **(idata_kwargs or {})}
    labels = Labels.of(model, {**(coords or {}), **(layout.get("coords") or {})})
    return layout | {"coords": labels.coords}


def _signed(tree: xr.DataTree, groups: Iterable[str] = _DRAWN_GROUPS) -> xr.DataTree:
    for name in set(groups).intersection(tree.children):
        tree[name].attrs.update(library_attrs())
    return tree


def _extended(idata: xr.DataTree, result: xr.DataTree) -> xr.DataTree:
    if "posterior_predictive" in idata.children:
        # This warning and that of Potentials begin as PyMC's do, so that users' filters hold.
        warnings.warn(
            "groups {'posterior_predictive'} already exist in the DataTree and will be overwritten",
            stacklevel=_CALLER,
        )
    idata.update(result)
    return idata


def _report(model: Any, resampled: Sequence[str]) -> None:
    if model.potentials:
        warnings.warn(
            "The effect of Potentials on other parameters is ignored during these draws, as in "
            "PyMC, so they may not follow the model.",
            stacklevel=_CALLER,
        )
    _log.info("Sampling: [%s]", ", ".join(resampled))
