"""`calibrate`: fit data simulated from the prior, and rank the true values among the draws."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.model.core import MODEL_MANAGER

from conjmc.api import sample
from conjmc.checks.alignment import Layout, names_to_compare
from conjmc.checks.calibration_report import CalibrationReport, make_report
from conjmc.checks.interruption import ended_by_interrupt
from conjmc.checks.ranks import rounding_error
from conjmc.checks.simulation import LogDensities, Simulator
from conjmc.checks.uniformity import LEAST_DRAWS, MOST_DRAWS, Orders, check_ranks, to_orders
from conjmc.graph.read.pymc_model import model_in_context
from conjmc.mcmc.progress import progress
from conjmc.numerics.arrays import Array
from conjmc.options import check_counts, generator
from conjmc.results.tree import Labels, posterior_group

SAMPLER_SETTINGS = {"draws": 1000, "chains": 1, "progressbar": False}
LEAST_SIMULATIONS = 10
# A Deterministic this far below the free variables is what rounding leaves of a sum that cancels.
CANCELLATION = 1e-13


def calibrate(
    model: pm.Model | None = None,
    *,
    simulations: int = 500,
    sampler: Callable[..., xr.DataTree] = sample,
    var_names: str | Iterable[str] | None = None,
    random_seed: int | Sequence[int] | np.random.Generator | None = None,
    progressbar: bool = True,
    **kwargs: Any,
) -> CalibrationReport:
    """Test a sampler by simulation-based calibration (Talts et al. 2018, Modrák et al. 2023).

    Each simulation draws true values from the prior and data given them, and samples the
    posterior. If the sampler is right, the true values rank uniformly among its draws. So do
    their log likelihood and log density, which expose a sampler that ignores the data. A correct
    sampler is called miscalibrated in at most 1% of runs, whatever the model's size.

    Parameters
    ----------
    model : pymc.Model, optional
        By default, the model on the context stack. It is not changed, and its observed values
        matter only for their shape.
    simulations : int
        At least 10. A shift of about ``4 / sqrt(simulations)`` posterior sds is detectable.
    sampler : callable
        Called with the keywords `model`, `draws`, `chains`, `random_seed` and `progressbar`, it
        returns a DataTree with every free variable. Its `model` holds the simulated data.
    var_names : str or iterable of str, optional
        The free variables and Deterministics to rank, besides the log densities. By default all
        of them, except Deterministics that the sampler leaves out.
    random_seed : int, sequence of int or numpy.random.Generator, optional
        Seeds the simulations and the sampler.
    progressbar : bool
        Whether to show the progress through the simulations.
    **kwargs
        Passed to `sampler`, which by default is asked for one chain of 1,000 draws.

    Returns
    -------
    CalibrationReport
        A simulation that raises an error is listed in it, and keeps it from passing. If 10
        fail before any works, or fewer than 10 work in all, the last error is raised instead.

    Raises
    ------
    ValueError
        If the model has an improper prior, a Potential, a transform that restricts a support,
        `total_size`, or no observed data.

    Examples
    --------
    >>> with pm.Model():
    ...     p = pm.Beta("p", 2, 5)
    ...     y = pm.Binomial("y", 20, p, observed=7)
    ...     report = calibrate(simulations=100, random_seed=1, progressbar=False)
    >>> report.verdict
    'calibrated'
    """
    model = model_in_context(model)
    check_counts(1, draws=(SAMPLER_SETTINGS | kwargs)["draws"])
    check_counts(LEAST_SIMULATIONS, simulations=simulations)
    rng = generator(random_seed)
    prior_seed, *seeds = rng.integers(2**30, size=1 + simulations).tolist()
    simulator = Simulator(model, prior_seed)
    ranker = _Ranker(simulator.model, var_names)
    settings = SAMPLER_SETTINGS | kwargs | {"model": simulator.model}

    orders, failures = list[Orders](), dict[int, str]()
    with _progress(simulations, progressbar) as advance, _quiet_logs(), _no_model():
        for number, seed in enumerate(seeds):
            try:
                truth = simulator.simulate()
                with ended_by_interrupt():
                    idata = sampler(random_seed=seed, **settings)
                orders.append(ranker.rank(truth, idata))
            except Exception as error:
                failures[number] = f"{type(error).__name__}: {error}"
                hopeless = not orders and len(failures) >= LEAST_SIMULATIONS
                if hopeless or simulations - len(failures) < LEAST_SIMULATIONS:
                    error.add_note(f"{len(failures)} of the first {number + 1} simulations failed.")
                    raise
            advance(1)

    points = min(each.shape[1] for each in orders)
    variables = [(layout.name, layout.labels) for layout in ranker.layouts]
    tests = check_ranks(
        np.stack([each[:, :points] for each in orders], axis=1),
        [len(labels) for _, labels in variables],
        rng,
    )
    densities = [(label, [label]) for label in ranker.log_densities.labels]
    free = [rv.name for rv in model.free_RVs]
    return make_report([*variables, *densities], tests, simulations, failures, free)


class _Ranker:
    """Orders one simulation's true values and draws, for each element and log density."""

    def __init__(self, model: pm.Model, var_names: str | Iterable[str] | None) -> None:
        names = names_to_compare(model, var_names, None)
        self._model, self._var_names = model, None if var_names is None else names
        self._free = [rv.name for rv in model.free_RVs]
        self._read: dict[str, Layout] = {}
        self.layouts: list[Layout] = []
        self.log_densities = LogDensities(model)

    def rank(self, truth: Mapping[str, Array], idata: xr.DataTree) -> Orders:
        posterior = posterior_group(idata)
        if missing := [name for name in self._free if name not in posterior]:
            raise ValueError(f"The sampler's posterior lacks the free variables {missing}.")
        if not self.layouts:
            self._lay_out(truth, idata)
        points, tolerances = {}, {}
        for name, layout in self._read.items():
            draws = _evenly_spaced(layout.arrange(posterior[name]))
            if name in self._free and not np.isfinite(draws).all():
                raise ValueError(f"The sampler gave `{name}` NaN or infinite draws.")
            points[name] = np.concatenate([truth[name].reshape(-1, 1), draws], axis=1, dtype=float)
            tolerances[name] = rounding_error([truth[name], draws])

        free = {name: points[name] for name in self._free}
        residue = CANCELLATION * max(np.abs(values).max(initial=0) for values in free.values())
        for name in points.keys() - free.keys():
            points[name][(np.abs(points[name]) < residue).all(axis=1)] = 0
        densities = self.log_densities(
            {name: x.T.reshape(x.shape[1], *self._read[name].shape) for name, x in free.items()}
        )
        ranked = [to_orders(points[x.name], tolerances[x.name]) for x in self.layouts]
        return np.concatenate([*ranked, to_orders(densities, rounding_error([densities]))])

    def _lay_out(self, truth: Mapping[str, Array], idata: xr.DataTree) -> None:
        names = names_to_compare(self._model, self._var_names, idata)
        labelled = Labels.of(self._model).dataset({n: truth[n] for n in (*self._free, *names)})
        self._read = {str(name): Layout.of(str(name), x) for name, x in labelled.items()}
        self.layouts = [self._read[name] for name in names if truth[name].size]
        if not self.layouts:
            raise ValueError(f"There is nothing to rank: {names} have no elements.")


def _evenly_spaced(draws: Array) -> Array:
    """Some of the draws in (element, chain, draw), with the chains end to end."""
    count = draws.shape[1] * draws.shape[2]
    if count < LEAST_DRAWS:
        raise ValueError(f"The sampler gave {count} draws; ranks need at least {LEAST_DRAWS}.")
    kept = min(count, MOST_DRAWS)
    return draws.reshape(len(draws), count)[:, np.arange(kept) * count // kept]


@contextlib.contextmanager
def _progress(simulations: int, shown: bool) -> Iterator[Callable[[int], None]]:
    """In a notebook without ipywidgets, rich warns as the bar starts, and at every refresh."""
    with warnings.catch_warnings(), progress("Calibrating", simulations, shown) as advance:
        warnings.filterwarnings("ignore", 'install "ipywidgets"')
        yield advance


@contextlib.contextmanager
def _no_model() -> Iterator[None]:
    """Empty the context stack, where a sampler could fit the user's model, or add to it."""
    contexts, MODEL_MANAGER.active_contexts = MODEL_MANAGER.active_contexts, []
    try:
        yield
    finally:
        MODEL_MANAGER.active_contexts = contexts


@contextlib.contextmanager
def _quiet_logs() -> Iterator[None]:
    """Hold back the samplers' log lines, which would repeat in every simulation."""
    levels = {log: log.level for log in map(logging.getLogger, ("conjmc", "pymc"))}
    try:
        for log in levels:
            log.setLevel(logging.CRITICAL)
        yield
    finally:
        for log, level in levels.items():
            log.setLevel(level)
