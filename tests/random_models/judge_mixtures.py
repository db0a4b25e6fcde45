"""Runs conjmc on one mixture: it may be right, or warn, but not be wrong in silence."""

import logging
import time

import numpy as np
from scipy import special

import conjmc
from tests.random_models.features import LARGEST_Z, interval_z, largest_z
from tests.random_models.judge import Verdict, logged, verdict_of
from tests.random_models.mixtures import oracle
from tests.random_models.mixtures.recipes import generate
from tests.random_models.mixtures.spelling import gathered

_EXTREME = 1e-12  # beyond it, and its inverse, values differ only by how they underflow


def judge_mixtures(seed, folder=None):
    """The oracle is quick, so nothing is kept in the `folder`."""

    def compare(verdict):
        draft = generate(seed)
        verdict.tags, model, start = draft.tags, draft.model, time.process_time()
        with logged() as records:
            tree = conjmc.sample(model=model, random_seed=seed, progressbar=False)
        verdict.sampling_seconds = time.process_time() - start
        verdict.route = tree["posterior"].attrs["conjmc_route"]
        verdict.reason = " ".join(x.getMessage() for x in records if x.levelno >= logging.WARNING)
        verdict.warned = bool(verdict.reason)
        with np.errstate(all="ignore"):
            _check(draft, gathered(tree["posterior"]), verdict)

    return verdict_of(Verdict(seed, mixtures=True), compare)


def outcome(verdict):
    """One word for each model. A result with a warning is neither right nor wrong."""
    found = (kind for kind in ("wrong", "crash", "guard", "unsure") if kind in verdict.findings)
    plain = "declined" if verdict.route == "mcmc" else "warned" if verdict.warned else "right"
    return next(found, plain)


def _check(draft, draws, verdict):
    if broken := [name for name, x in draws.items() if not np.isfinite(x).all()]:
        verdict.note("wrong", f"{', '.join(broken)} is not finite")
        return
    values = {name: x for column in draft.columns for name, x in column.read(draws).items()}
    values["w"] = draft.weights.read(draws, len(next(iter(draws.values()))))
    expected = oracle.solve(draft, np.random.default_rng(verdict.seed))
    if "z" in draws:
        values["z"] = draws["z"][:, oracle.watched(draft)]
    else:
        del expected["z"]
    found, expected = _quantities(draft, values), _quantities(draft, expected)
    own, reference = (np.array([x[name] for name in found]) for x in (found, expected))
    by_quantity = interval_z(own, reference)
    for what, z in {
        f"a share of {list(found)[by_quantity.argmax()]}": by_quantity.max(),
        "the moments": largest_z(own, reference),
    }.items():
        if not z < LARGEST_Z:
            kind = "flagged" if verdict.warned else "wrong"
            verdict.note(kind, f"{what}: off by {z:.1f} standard errors")


def _quantities(draft, values):
    """Each component's parameters, their extremes, some rows' densities, and the labels."""
    found = {}
    for name in sorted(values.keys() - {"z"}):
        x = values[name].reshape(*values[name].shape[:2], -1)[..., -1]
        if name in ("w", "p"):
            x = special.logit(x.clip(_EXTREME, 1 - 1e-6))
        elif name in ("sigma", "rate", "tau"):
            x = np.log(x.clip(_EXTREME, 1 / _EXTREME))
        found |= {f"{name}[{k}]": each for k, each in enumerate(x.T)}
        found |= {f"the least {name}": x.min(1), f"the largest {name}": x.max(1)}
    logits = oracle.logits(draft, values)
    densities = special.logsumexp(logits, axis=1)
    found |= {"the first density": densities[:, 0], "the last density": densities[:, -1]}
    if "z" in values:
        z = values["z"]
        found["the last label"], found["its company"] = z[:, -1], np.sum(z == z[:, -1:], axis=1)
        found["the labels' density"] = np.take_along_axis(logits, z[:, None], 1).sum((1, 2))
    return {name: np.round(x, 9) for name, x in found.items()}
