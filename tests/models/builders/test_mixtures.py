"""`gaussian_mixture` and `latent_classes`, against SciPy's densities and importance sampling."""

import itertools

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.graph.replace import graph_replace
from scipy import special, stats

import conjmc
from conjmc import limits, models
from tests import containers
from tests.models.builders.test_builders import interpret, log_joint
from tests.route_models import QUIET

RNG = np.random.default_rng(0)
TRUE = np.arange(40) % 2
TABLE = RNG.normal(size=(40, 3)) @ np.triu(np.ones((3, 3))) + 12 * TRUE[:, None]
FRAME = pd.DataFrame(TABLE, columns=[*"abc"]).mask(RNG.random((40, 3)) < 0.15)
ANSWERS = pd.DataFrame(
    {
        "drink": ["tea", "ale", None, "milk", "tea", "tea"],
        "smokes": ["no", "yes", "yes", None, "no", "no"],
        "cars": [0, 2, 2, 1, 0, 1],
    }
)
PRIOR = {"mu0": [0, 0.5, 0], "beta": 1.5, "nu": 6.5, "scale": np.linalg.inv(3 + 3 * np.eye(3))}
W, MU = np.array([0.3, 0.7]), np.array([[0.0, 1, -1], [11, 12, 13]])
PRECISION = np.array([np.eye(3) + 0.3, 2 * np.eye(3) - 0.4])


def seen_density(row, mu, cov):
    """Of the cells that are there, for batches of parameters."""
    seen = ~np.isnan(row)
    gap, cov = (row - mu)[..., seen], cov[..., seen, :][..., seen]
    squares = np.sum(gap * np.linalg.solve(cov, gap[..., None])[..., 0], axis=-1)
    return np.exp(-squares / 2) / np.sqrt(np.linalg.det(2 * np.pi * cov))


def default_density(y):
    return log_joint(models.gaussian_mixture(y, 2), w=W, mu=MU, precision=PRECISION)


@pytest.mark.parametrize("y", [TABLE, FRAME.to_numpy()], ids=["complete", "gaps"])
def test_the_density_of_a_table(y):
    covs, expected = np.linalg.inv(PRECISION), stats.dirichlet.logpdf(W, [2, 2])
    for mu, precision, cov in zip(MU, PRECISION, covs, strict=True):
        expected += stats.wishart.logpdf(precision, 6.5, PRIOR["scale"])
        expected += stats.multivariate_normal.logpdf(mu, PRIOR["mu0"], cov / 1.5)
    expected += sum(np.log(W @ seen_density(row, MU, covs)) for row in y)
    model = models.gaussian_mixture(y, 2, alpha=2, **PRIOR)
    assert_allclose(log_joint(model, w=W, mu=MU, precision=PRECISION), expected)
    # PyMC's samplers get another graph, which has been rewritten.
    values = map(pt.constant, (W, PRECISION, MU))
    transforms = (model.rvs_to_transforms[rv] for rv in model.free_RVs)
    point = [t.forward(x) if t else x for t, x in zip(transforms, values, strict=True)]
    logp = graph_replace(
        model.logp(jacobian=False), dict(zip(model.value_vars, point, strict=True))
    )
    assert_allclose(interpret(logp), expected)


def test_the_density_of_a_column():
    y, mu, precision = FRAME["a"], MU[:, 0], np.array([0.5, 2])
    expected = stats.gamma.logpdf(precision, 1.5, scale=4).sum()
    expected += stats.norm.logpdf(mu, 1, (0.1 * precision) ** -0.5).sum()
    expected += np.log(
        stats.norm.pdf(y.dropna().to_numpy()[:, None], mu, precision**-0.5) @ W
    ).sum()
    model = models.gaussian_mixture(y, 2, mu0=1, beta=0.1, nu=3, scale=2)
    assert_allclose(log_joint(model, w=W, mu=mu, precision=precision), expected)


@pytest.mark.usefixtures("_rare_alarms")
def test_rows_with_gaps_against_importance_sampling():
    """Patterns with fewer rows than cells, with more, with two gaps, and with tied rows."""
    x = np.nan
    y = [[1, 1.5, x], [-1, 0.5, x], [1, 1.5, x], [2, -1, x], [x, x, 2], [x, x, -1], [x, -1, 1.5]]
    y, rng, count = np.array([*y, [0.5, 0, -1]]), np.random.default_rng(1), 100_000
    precision = stats.wishart.rvs(6.5, PRIOR["scale"], (count, 2), rng)
    root = np.linalg.cholesky(np.linalg.inv(precision) / 1.5)
    mu = PRIOR["mu0"] + np.matvec(root, rng.normal(size=(count, 2, 3)))
    prior = {"w": rng.dirichlet([1, 1], count), "mu": mu, "precision": precision}
    cov = np.linalg.inv(precision)
    weights = np.prod([np.sum(prior["w"] * seen_density(row, mu, cov), 1) for row in y], axis=0)
    weights /= weights.sum()

    def summaries(draws):
        cells = draws["precision"].reshape(-1, 2, 9)
        each = np.concatenate([draws["mu"], cells, np.log(cells[..., ::4])], axis=-1)
        return np.sum(draws["w"][..., None] * each, axis=1)

    model = models.gaussian_mixture(y, 2, **PRIOR)
    tree = conjmc.sample(2500, model=model, route="mixture", random_seed=0, **QUIET)
    assert "Metropolis" not in str(conjmc.explain(model))
    drawn = summaries({k: np.concatenate(tree["posterior"][k].values) for k in prior})
    expected = weights @ summaries(prior)
    errors = weights**2 @ (summaries(prior) - expected) ** 2 + 3 * drawn.var(0) / len(drawn)
    assert np.all(np.abs(drawn.mean(0) - expected) < 4 * np.sqrt(errors))


def test_too_many_patterns_of_gaps_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_MIXTURE_MARGINS", 30)
    with pytest.raises(conjmc.NotConjugateError, match="patterns of gaps"):
        conjmc.relabel(
            conjmc.sample(4, model=models.gaussian_mixture(TABLE, 2), **QUIET),
            models.gaussian_mixture(np.tile(FRAME, 3), 2),
        )


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-6, 6), min_size=3, max_size=3), st.floats(-100, 100))
def test_the_defaults_follow_a_change_of_units(powers, origin):
    unit = 10.0 ** np.array(powers)
    model = models.gaussian_mixture((TABLE + origin) * unit, 2)
    point = {"w": W, "mu": (MU + origin) * unit, "precision": PRECISION / np.outer(unit, unit)}
    log_jacobian = np.log(unit).sum() * (len(TABLE) + 2 - 2 * 4)
    assert_allclose(log_joint(model, **point) + log_jacobian, default_density(TABLE), 1e-7)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_the_defaults_leave_tight_clusters_tight(gaps):
    rng, sd = np.random.default_rng(2), np.array([1, 1e-3, 0.03])
    true = np.repeat([0, 1, 2], [150, 100, 60])
    noise = rng.normal(size=(310, 2)) * sd[true, None]
    y = np.where(rng.random((310, 2)) < gaps, np.nan, noise + 30 * true[:, None] * [1, -1])
    model = models.gaussian_mixture(y, 3)
    tree = conjmc.relabel(conjmc.sample(200, model=model, random_seed=0, **QUIET), model)
    cov = np.linalg.inv(tree["posterior"]["precision"].values).mean((0, 1))
    assert_allclose(
        np.diagonal(cov, 0, 1, 2) ** 0.5, [noise[true == k].std(0) for k in range(3)], 0.1
    )


def test_latent_classes_against_enumeration():
    model = models.latent_classes(ANSWERS, 2, alpha=[1, 3], level_alpha=0.5)
    assert model.coords["level_drink"] == ("ale", "milk", "tea")
    labellings, logps = np.array(list(itertools.product([0, 1], repeat=6))), []
    for z in labellings:
        logps.append(special.betaln(1 + np.sum(z == 0), 3 + z.sum()))
        for (_, column), k in itertools.product(ANSWERS.items(), (0, 1)):
            counts = np.array([np.sum(column[z == k] == x) for x in column.dropna().unique()]) + 0.5
            logps[-1] += special.gammaln(counts).sum() - special.gammaln(counts.sum())
    tree = conjmc.sample(2500, model=model, route="mixture", random_seed=0, **QUIET)
    drawn = tree["posterior"]["z"].mean(["chain", "draw"])
    assert_allclose(drawn, special.softmax(logps) @ labellings, atol=0.035)


def test_the_evidence_of_a_column_against_enumeration():
    y, logps = np.array([-2.1, -1.2, 0.4, 1.9, 2.6, 3.3]), []
    for z in map(np.array, itertools.product([0, 1], repeat=len(y))):
        logps.append(special.betaln(1 + np.sum(z == 0), 1 + z.sum()))
        for x in (y[z == k] for k in (0, 1) if np.any(z == k)):
            logps[-1] += stats.multivariate_t.logpdf(x, 0 * x, (np.eye(len(x)) + 2) / 3, df=6)
    model = models.gaussian_mixture(y, 2, mu0=0, beta=0.5, nu=6, scale=0.5)
    evidence = conjmc.log_evidence(model, random_seed=0)
    assert evidence == pytest.approx(special.logsumexp(logps), abs=0.1)


@pytest.mark.parametrize(
    ("build", "y"),
    [
        (models.gaussian_mixture, pd.Series(TABLE[:, 0])),
        (models.gaussian_mixture, pd.DataFrame(TABLE)),
        (models.latent_classes, pd.DataFrame(np.tile(TRUE, (6, 1)).T)),
    ],
)
def test_membership_finds_its_rows_after_an_empty_one(build, y):
    model = build(y.drop([0, 2]).reindex(y.index), 2)
    tree = conjmc.relabel(conjmc.sample(20, model=model, random_seed=0, **QUIET), model)
    [membership] = tree["membership"].data_vars.values()
    assert_array_equal(membership["obs"], y.index.drop([0, 2]))
    assert_array_equal(membership.argmax("component"), 1 - TRUE[membership["obs"]])


def test_levels_of_any_type_can_be_saved(tmp_path):
    days = pd.Series(pd.to_datetime(["2020-01-01", "2021-01-01"] * 3))
    y = {
        "bin": pd.cut(np.arange(6), [-1, 2, 5]),
        "day": days.dt.date,
        "year": days.dt.to_period("Y"),
    }
    model = models.latent_classes(pd.DataFrame(y), 2)
    conjmc.sample(4, model=model, random_seed=0, **QUIET).to_netcdf(tmp_path / "draws.nc")
    assert [model.coords[f"level_{name}"][0] for name in y] == ["(-1, 2]", "2020-01-01", "2020"]


def data_of(model):
    return {x.name: x.get_value() for x in model.data_vars}


@pytest.mark.parametrize(
    "name", ["polars", "Arrow", "Dataset", "dict of masked", "lists", "masked"]
)
def test_containers(name):
    held = (containers.TABLES | containers.MAPPINGS | containers.ARRAYS)[name]
    model, plain = (models.gaussian_mixture(y, 2) for y in (held(FRAME), FRAME))
    np.testing.assert_equal(data_of(model), data_of(plain))
    assert model.coords["feature"] == ((0, 1, 2) if name in containers.ARRAYS else (*"abc",))
    model, plain = (models.latent_classes(y, 2) for y in (held(ANSWERS), ANSWERS))
    np.testing.assert_equal([*data_of(model).values()], [*data_of(plain).values()])


@pytest.mark.parametrize("name", ["list", "masked", "polars frame", "Arrow", "DataArray"])
def test_containers_of_a_column(name):
    model = models.gaussian_mixture(containers.COLUMNS[name](FRAME["a"]), 2)
    assert_array_equal(model["y_data"].get_value(), FRAME["a"].dropna())


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (TABLE, {"n_components": 1}, "`n_components` must be a whole number of at least 2"),
        (TABLE, {"nu": 2}, "`nu` must be above 2"),
        (TABLE, {"alpha": [1, 2, 3]}, "`alpha` must have shape"),
        (TABLE * [1, 0, 1], {}, "`y` does not vary in column 1.*pass `scale`"),
        ([3, 3, 3], {}, "`y` does not vary, .*pass `scale`"),
        ([], {}, "no observations.*pass `mu0`"),
        (FRAME.assign(b=np.nan), {}, "no observations.*pass `mu0`"),
        ([1, 2, np.inf], {}, "`y`"),
        (np.ones((2, 2, 2)), {}, "rows by columns"),
        (None, {}, "`y` is None"),
    ],
)
def test_bad_input(y, options, message):
    with pytest.raises(ValueError, match=message):
        models.gaussian_mixture(y, **{"n_components": 2} | options)


@pytest.mark.parametrize("y", [[1.0, 2], [[1.0, np.nan], [np.nan, 2], [3, 5]], TABLE[:, [0, 0, 1]]])
def test_few_rows_and_repeated_columns_have_a_default(y):
    tree = conjmc.sample(
        20, model=models.gaussian_mixture(y, 3), route="mixture", random_seed=0, **QUIET
    )
    assert np.isfinite(tree["posterior"]["mu"]).all()


def test_latent_classes_refuses_what_is_not_categorical():
    with pytest.raises(ValueError, match=r"only one level in column.*'same'"):
        models.latent_classes(ANSWERS.assign(same="x"), 2)
    with pytest.raises(ValueError, match="continuous quantity"):
        models.latent_classes(FRAME, 2)
