"""Every public call, each with what it needs made beforehand."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

import conjmc
from benchmarks import cases
from benchmarks.measure import QUIET

type Call = Callable[[], Any]

SEEDED = {"random_seed": 0, **QUIET}


class Setting:
    """A hierarchy of `groups` with ten rows each, and what calls on it start from."""

    def __init__(self, groups: int, folder: str) -> None:
        self.groups, self.path, case = groups, Path(folder) / "post.nc", cases.multilevel(groups)
        self.model, data = case.model, case.data
        self.batch = {"y": data["y"], "X": data["X"], "g": data["g"] - 1}

    @property
    def post(self) -> conjmc.Posterior:
        """A new one each time, since one keeps what it has worked out."""
        return conjmc.posterior(self.model)

    @cached_property
    def idata(self) -> xr.DataTree:
        return conjmc.sample(model=self.model, **SEEDED)

    @property
    def arms(self) -> pm.Model:
        y = np.random.default_rng(0).binomial(50, 0.3, self.groups)
        with pm.Model(coords={"arm": range(self.groups)}) as model:
            pm.Binomial("y", 50, pm.Beta("p", 1, 1, dims="arm"), observed=y, dims="arm")
        return model

    @cached_property
    def mixture(self) -> tuple[xr.DataTree, pm.Model]:
        y = np.random.default_rng(0).normal(np.arange(10 * self.groups) % 2 * 6)
        with pm.Model() as model:
            weights, means = pm.Dirichlet("w", [1, 1]), pm.Normal("mu", 0, 10, shape=2)
            pm.NormalMixture("y", weights, means, sigma=1, observed=y)
        return conjmc.sample(model=model, **SEEDED), model

    @cached_property
    def saved(self) -> Path:
        self.post.save(self.path)
        return self.path


def _solved(function: Callable[..., conjmc.Posterior], *arguments: Any) -> Call:
    """A posterior is solved when it is first read."""
    return lambda: function(*arguments).log_evidence


def _patched(model: pm.Model) -> None:
    with conjmc.patched():
        pm.sample(model=model, **SEEDED)


def _predictive(post: conjmc.Posterior) -> None:
    post.predictive("y", {"X": np.ones((5, 1)), "g": range(5)}).interval(0.9)


def _as_prior(post: conjmc.Posterior) -> None:
    with pm.Model():
        post.as_prior()


def _on_draws(function: Callable[..., Any], setting: Setting, **options: Any) -> Call:
    return partial(function, setting.idata.copy(), model=setting.model, **options)


def _reading(attribute: str) -> Callable[[Setting], Call]:
    return lambda x: partial(getattr, x.post, attribute)


# Those on a hierarchy, whose route is quadrature.
ON_GROUPS: dict[str, Callable[[Setting], Call]] = {
    "sample": lambda x: partial(conjmc.sample, model=x.model, **SEEDED),
    "patched": lambda x: partial(_patched, x.model),
    "explain": lambda x: partial(conjmc.explain, x.model),
    "posterior": lambda x: partial(conjmc.posterior, x.model),
    "log_evidence": lambda x: partial(conjmc.log_evidence, x.model),
    "compare": lambda x: partial(conjmc.compare, {"a": x.model, "b": x.model}),
    "load": lambda x: _solved(conjmc.load, x.saved, x.model),
    "merge": lambda x: _solved(conjmc.merge, [post := x.post, post.prior().update(x.batch)]),
    "sample_prior_predictive": lambda x: partial(
        conjmc.sample_prior_predictive, model=x.model, random_seed=0
    ),
    "sample_posterior_predictive": lambda x: _on_draws(
        conjmc.sample_posterior_predictive, x, random_seed=0, progressbar=False
    ),
    "compute_log_likelihood": lambda x: _on_draws(
        conjmc.compute_log_likelihood, x, progressbar=False
    ),
    "compute_log_prior": lambda x: _on_draws(conjmc.compute_log_prior, x, progressbar=False),
    "relabel": lambda x: partial(conjmc.relabel, *x.mixture),
    "Posterior.route": _reading("route"),
    "Posterior.error": _reading("error"),
    "Posterior.log_evidence": _reading("log_evidence"),
    "Posterior[name]": lambda x: partial(lambda post: post["b"].interval(0.9), x.post),
    "Posterior.mean": lambda x: x.post.mean,
    "Posterior.std": lambda x: x.post.std,
    "Posterior.summary": lambda x: x.post.summary,
    "Posterior.sample": lambda x: partial(x.post.sample, random_seed=0),
    "Posterior.predictive": lambda x: partial(_predictive, x.post),
    "Posterior.update": lambda x: _solved(x.post.update, x.batch),
    "Posterior.prior": lambda x: x.post.prior,
    "Posterior.save": lambda x: partial(x.post.save, x.path),
    "Posterior.as_prior": lambda x: partial(_as_prior, x.post),
}
# Those that need labels or a closed form, or that sample many times.
ON_ARMS: dict[str, Callable[[Setting], Call]] = {
    "sample": lambda x: partial(conjmc.sample, model=x.arms, **SEEDED),
    "Posterior.parameters": lambda x: partial(getattr, conjmc.posterior(x.arms), "parameters"),
    "Posterior.extend": lambda x: _solved(
        conjmc.posterior(x.arms).extend, Setting(x.groups + 1, "").arms
    ),
    "Posterior.best": lambda x: partial(conjmc.posterior(x.arms).best, "p"),
    "Posterior.uplift": lambda x: partial(conjmc.posterior(x.arms).uplift, "p", 1, 0),
    "calibrate": lambda x: partial(
        conjmc.calibrate, x.arms, simulations=100, random_seed=0, progressbar=False
    ),
    "validate": lambda x: partial(conjmc.validate, x.arms, random_seed=0, progressbar=False),
}


def untimed() -> set[str]:
    """The public functions, methods and properties that have no entry here."""
    functions = {name for name in conjmc.__all__ if not inspect.isclass(getattr(conjmc, name))}
    members = {f"Posterior.{name}" for name in vars(conjmc.Posterior) if name[0] != "_"}
    return (functions | members) - ON_GROUPS.keys() - ON_ARMS.keys()
