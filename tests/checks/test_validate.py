"""`validate` against closed-form draws with planted errors, and its tests on simulated chains."""

import contextlib
import functools
import runpy
import signal as signals
import subprocess
import sys
from xml.etree import ElementTree

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, special, stats

import conjmc
from conjmc import models
from conjmc.checks import pair_selection, validate
from conjmc.checks.convergence import measure_mixing
from conjmc.checks.ranks import pooled_ranks
from conjmc.checks.report import MAX_R_HAT, MIN_ESS
from conjmc.checks.two_sample import compare_samples
from tests import ROOT

pytestmark = pytest.mark.usefixtures("_rare_alarms")
SIZE = (4, 1000)
COORDS = {"group": ["a", "b", "c"], "side": ["left", "right"]}
DIMS = {"p": ["group"], "grid": ["group", "side"]}
OBSERVED = np.array([0.3, -1.2, 0.8, 1.9])
COUNTS = np.array([3, 9, 20])
LABELS = ["$5 to $10", "<i>&"]


def autoregressive(rng, elements, draws, autocorrelation=0.0):
    """Four stationary standard normal AR(1) chains for each element."""
    noise = rng.standard_normal((elements, 4, draws))
    noise[..., 1:] *= np.sqrt(1 - autocorrelation**2)
    return signal.lfilter([1], [1, -autocorrelation], noise)


def assorted_chains(rng, elements, draws, autocorrelation):
    """Equal numbers of normal, funnel, dependent Cauchy, count and 1% binary elements."""
    a, b, c, d, e = np.split(autoregressive(rng, elements, draws, autocorrelation), 5)
    cauchy = np.tan(np.pi * (special.ndtr(0.8 * a + 0.6 * c) - 0.5))
    return [a, b * np.exp(a / 2), cauchy, np.floor(np.exp(d)), e > special.ndtri(0.99)]


def failures(candidate, reference):
    comparison = compare_samples(candidate, reference)
    limit = comparison.critical_z
    return [outcome for outcome in comparison.outcomes if abs(outcome.z) > limit]


def false_alarms(elements, candidate_autocorrelation, mcmc_autocorrelation, runs, seed=0):
    """Count the runs in which two samples of one distribution fail a test."""
    rng = np.random.default_rng(seed)
    return sum(
        bool(
            failures(
                assorted_chains(rng, elements, 1000, candidate_autocorrelation),
                assorted_chains(rng, elements, 2500, mcmc_autocorrelation),
            )
        )
        for _ in range(runs)
    )


def build_model():
    with pm.Model(coords=COORDS) as model:
        tau = pm.Gamma("tau", 3, 3)
        mu = pm.Normal("mu", 0, tau=tau)
        pm.Normal("y", mu, tau=tau, observed=OBSERVED)
        p = pm.Dirichlet("p", np.ones(3), dims="group")
        pm.Multinomial("counts", COUNTS.sum(), p, observed=COUNTS)
        pm.Deterministic("total", p.sum())
        pm.Normal("grid", np.arange(6).reshape(3, 2), 1, dims=("group", "side"))
        pm.Normal("empty", shape=0)
    return model


def closed_form_draws(seed=0):
    """The posterior of `build_model`, by the Normal-Gamma and Dirichlet updates."""
    rng = np.random.default_rng(seed)
    n, mean = OBSERVED.size, OBSERVED.mean()
    rate = 3 + n * (OBSERVED.var() + mean**2 / (n + 1)) / 2
    tau = rng.gamma(3 + n / 2, 1 / rate, SIZE)
    p = rng.dirichlet(1 + COUNTS, SIZE)
    return {
        "tau": tau,
        "mu": rng.normal(n * mean / (n + 1), ((n + 1) * tau) ** -0.5),
        "p": p,
        "total": p.sum(axis=-1),
        "grid": rng.normal(np.arange(6).reshape(3, 2), 1, (*SIZE, 3, 2)),
        "empty": np.empty((*SIZE, 0)),
    }


def as_idata(draws):
    return az.from_dict({"posterior": draws}, coords=COORDS, dims=DIMS)


def edited(idata, edit):
    return xr.DataTree.from_dict(
        {**idata.to_dict(), "/posterior": edit(idata.posterior.to_dataset().copy(deep=True))}
    )


def shuffled(draws):
    return np.random.default_rng(1).permutation(draws.ravel()).reshape(draws.shape)


def failed_checks(report):
    return report.table.loc[~report.table["passed"], "failed"].to_dict()


def sampling(idata):
    """A stand-in for `pm.sample`, with its signature, from which conjmc learns its keywords."""
    return functools.wraps(pm.sample)(lambda **_: idata)


def titles(figure):
    return [panel.get_title() for panel in figure.axes]


def legend_texts(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def html_rows(report):
    page = ElementTree.fromstring(report._repr_html_().replace("<br>", "<br/>"))
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    return build_model()


@pytest.fixture(scope="module")
def healthy(model):
    return validate(model, idata=as_idata(closed_form_draws()), random_seed=0, progressbar=False)


@pytest.fixture
def draws():
    return closed_form_draws()


@pytest.fixture
def revalidate(model, healthy, monkeypatch):
    """`validate`, with the one real MCMC run standing in for a fresh one."""

    def run(idata, mcmc_idata=healthy.mcmc_idata, **options):
        monkeypatch.setattr(pm, "sample", sampling(mcmc_idata))
        return validate(model, idata=idata, **options)

    return run


class TestRealMCMC:
    def test_closed_form_agrees(self, healthy):
        assert (healthy.verdict, healthy.passed) == ("agrees", True)
        assert healthy.seconds is None
        assert "agrees" in repr(healthy)

    def test_table_matches_arviz(self, healthy):
        names = ["tau", "mu", "p", "grid"]
        summary = az.summary(
            healthy.mcmc_idata, var_names=names, kind="all_median", round_to="none"
        )
        assert list(healthy.table.index) == [*summary.index, "total"]
        assert_allclose(healthy.table["mcmc_median"][:-1], summary["median"], atol=0.005)

    def test_checks_conjmc_by_default(self):
        with pm.Model():
            pm.Binomial("y", 20, pm.Beta("p", 2, 5), observed=7)
            report = validate(random_seed=0, progressbar=False, draws=1000, chains=2)
        assert report.passed
        assert report.idata.posterior.attrs["conjmc_route"] == "exact"
        assert dict(report.mcmc_idata.posterior.sizes) == {"chain": 2, "draw": 1000}
        assert "conjmc" in repr(report)

    def test_discrete_model_with_one_chain(self):
        with pm.Model() as discrete:
            pm.Categorical("k", [0.2, 0.3, 0.5])
        k = np.random.default_rng(0).choice(3, (1, 4000), p=[0.2, 0.3, 0.5])
        report = validate(discrete, idata=as_idata({"k": k}), random_seed=0, chains=1, quiet=True)
        assert report.passed
        assert report.table.loc["k", "mcmc_r_hat"] == pytest.approx(1, abs=0.01)

    @pytest.mark.parametrize(
        ("plant", "check"),
        [
            (lambda x: x + 0.25, "location"),
            (lambda x: x - 0.25, "location"),
            (lambda x: 2 + 1.2 * (x - 2), "spread"),
            (lambda x: 2 + 0.8 * (x - 2), "spread"),
            (lambda x: np.maximum(x, 2 - 1.7), "lower_tail"),
            (lambda x: np.minimum(x, 2 + 1.7), "upper_tail"),
        ],
    )
    def test_planted_marginal_error(self, revalidate, draws, plant, check):
        draws["grid"][..., 1, 0] = plant(draws["grid"][..., 1, 0])  # Normal(2, 1)
        report = revalidate(as_idata(draws))
        assert (report.verdict, report.passed) == ("disagrees", False)
        assert list(failed_checks(report)) == ["grid[b, left]"]
        assert check in failed_checks(report)["grid[b, left]"]
        assert f"{check} (z = " in repr(report)

    def test_prior_returned(self, revalidate, draws):
        draws["p"] = np.random.default_rng(0).dirichlet(np.ones(3), SIZE)
        assert list(failed_checks(revalidate(as_idata(draws)))) == ["p[a]", "p[b]", "p[c]"]

    def test_z_is_draws_minus_mcmc(self, revalidate, draws):
        draws["mu"] += 1
        assert revalidate(as_idata(draws)).table.loc["mu", "location"] > 10

    def test_lost_funnel(self, revalidate, draws):
        draws["tau"] = shuffled(draws["tau"])
        report = revalidate(as_idata(draws))
        assert failed_checks(report) == {"tau": "spread_dependence", "mu": "spread_dependence"}
        assert report.table.loc["mu", "partner"] == "tau"

    def test_lost_correlation_between_elements(self, revalidate, draws):
        draws["p"][..., 0] = shuffled(draws["p"][..., 0])
        assert "correlation" in failed_checks(revalidate(as_idata(draws)))["p[a]"]

    def test_wrong_constant(self, revalidate, draws):
        draws["total"] += 1e-6
        assert list(failed_checks(revalidate(as_idata(draws)))) == ["total"]

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_one_non_finite_draw(self, revalidate, draws, value):
        draws["mu"][2, 5] = value
        report = revalidate(as_idata(draws))
        assert report.verdict == "disagrees"
        assert failed_checks(report) == {"mu": "not_finite"}

    def test_var_names_limit_the_comparison(self, revalidate, draws):
        draws["mu"] += 1
        report = revalidate(as_idata(draws), var_names="p")
        assert report.passed
        assert list(report.table.index) == ["p[a]", "p[b]", "p[c]"]

    def test_deterministics_are_optional(self, revalidate, draws):
        del draws["total"]
        assert revalidate(as_idata(draws)).passed


class TestConvergence:
    @pytest.mark.parametrize(
        ("edit", "reason"),
        [
            (lambda post: post.assign(mu=post.mu + (post.chain == 0)), "R-hat of mu"),
            (lambda post: post.isel(draw=slice(40)), "ESS of"),
            (lambda post: post.assign(mu=0 * post.mu - 1), "mu never moved"),
        ],
    )
    def test_unconverged_mcmc(self, revalidate, healthy, edit, reason):
        report = revalidate(healthy.idata, edited(healthy.mcmc_idata, edit))
        assert (report.verdict, report.passed) == ("inconclusive", False)
        assert reason in report.reason

    @pytest.mark.parametrize(("per_chain", "verdict"), [(1, "agrees"), (25, "inconclusive")])
    def test_divergences(self, revalidate, healthy, per_chain, verdict):
        mcmc_idata = healthy.mcmc_idata.copy(deep=True)
        mcmc_idata.sample_stats["diverging"].values[:] = np.arange(2500) < per_chain
        assert revalidate(healthy.idata, mcmc_idata).verdict == verdict

    def test_sticky_draws_do_not_pass_on_their_wide_errors(self, revalidate, draws):
        draws["grid"][..., 0, 0] = autoregressive(np.random.default_rng(0), 1, 1000, 0.99)[0]
        report = revalidate(as_idata(draws))
        assert report.verdict == "inconclusive"
        assert "under test" in report.reason

    def test_many_healthy_elements_converge(self):
        r_hat, ess = measure_mixing(autoregressive(np.random.default_rng(0), 1000, 1000, 0.7))
        assert r_hat.max() > 1.01  # the usual limit would fail them
        assert r_hat.max() < MAX_R_HAT
        assert ess.min() > MIN_ESS


class TestAlignment:
    @pytest.mark.parametrize(
        "edit",
        [
            lambda post: post.sel(group=["c", "a", "b"], side=["right", "left"]),
            lambda post: post.transpose("side", "draw", "group", "chain", ...),
            lambda post: post.drop_vars(["group", "side"]).rename(group="grid_dim_0"),
            lambda post: post.sel(group=["c", "a", "b"]).rename(group="level"),
        ],
        ids=["reordered", "transposed", "unlabelled", "renamed"],
    )
    def test_layout_does_not_matter(self, revalidate, healthy, edit):
        assert revalidate(edited(healthy.idata, edit)).table.equals(healthy.table)

    def test_invariants_of_a_factor_model_are_aligned_by_label(self, monkeypatch):
        rng = np.random.default_rng(0)
        values = rng.normal(size=(40, 1)) * [3, 1, 0.3, 0] + rng.normal(size=(40, 4))
        model = models.ppca(values, 1)
        idata = conjmc.sample(50, model=model, chains=2, random_seed=0, progressbar=False)
        monkeypatch.setattr(pm, "sample", sampling(idata))
        dims = set(idata.posterior.dims) - {"chain", "draw"}
        flipped = edited(idata, lambda post: post.isel(dict.fromkeys(dims, slice(None, None, -1))))
        table = validate(model, idata=flipped).table
        assert_allclose(table["median"], table["mcmc_median"])

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda post: post.drop_vars("mu"), r"lacks \['mu'\]"),
            (lambda post: post.isel(group=[0, 1]), r"`p` has shape \(2,\).*\(3,\)"),
            (lambda post: post.isel(side=0), "`grid` has dims"),
            (lambda post: post.isel(chain=0), "`tau` has dims"),
            (lambda post: post.isel(draw=slice(3)), "3 draws per chain"),
            (lambda post: post.assign_coords(group=["a", "b", "z"]), r"labels \['c'\]"),
        ],
    )
    def test_mismatched_idata(self, revalidate, healthy, edit, message):
        with pytest.raises(ValueError, match=message):
            revalidate(edited(healthy.idata, edit))

    @pytest.mark.parametrize(
        ("var_names", "message"),
        [(["nu"], r"\['nu'\] are not"), (["y"], "are not"), ([], "nothing"), ("empty", "nothing")],
    )
    def test_bad_var_names(self, revalidate, healthy, var_names, message):
        with pytest.raises(ValueError, match=message):
            revalidate(healthy.idata, var_names=var_names)

    def test_idata_without_a_posterior(self, model):
        with pytest.raises(ValueError, match="no posterior"):
            validate(model, idata=xr.DataTree())
        with pytest.raises(TypeError, match="DataTree"):
            validate(model, idata={"mu": []})


@pytest.fixture(scope="module")
def exact():
    """A report on conjmc's own answer, with SciPy's draws in the place of MCMC's."""
    with pm.Model(coords={"arm": LABELS}) as model:
        p = pm.Beta("p", 2, 5, dims="arm")
        pm.Binomial("y", 20, p, observed=pm.Data("seen", [7, 12]))
        pm.Deterministic("lift", p[1] - p[0])
        pm.Poisson("k", 3)
        pm.Cauchy("c", 0, 1)
        pm.Gamma("g", 0.2, 1)
    rng, size = np.random.default_rng(0), (4, 2500)
    p = rng.beta([9, 14], [18, 13], (*size, 2))
    draws = {"p": p, "lift": p[..., 1] - p[..., 0], "k": rng.poisson(3, size)}
    draws |= {"c": rng.standard_cauchy(size), "g": rng.gamma(0.2, size=size)}
    mcmc = az.from_dict({"posterior": draws}, coords={"arm": LABELS}, dims={"p": ["arm"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pm, "sample", sampling(mcmc))
        report = validate(model, random_seed=0, quiet=True)
    pm.set_data({"seen": [0, 0]}, model)  # must not reach the plot
    return report


class TestDisplay:
    @pytest.mark.parametrize(
        ("label", "density"),
        [
            ("p[<i>&]", stats.beta(14, 13).pdf),
            ("c", stats.cauchy.pdf),
            ("g", lambda x: x * stats.gamma.pdf(x, 0.2)),  # that of log g
        ],
    )
    def test_exact_density_lies_over_the_histogram(self, exact, label, density):
        [panel] = exact.plot(label).axes
        (x, y), bars = panel.lines[0].get_data(), panel.patches[0].get_data()
        assert_allclose(y / y.max(), density(x) / density(x).max())
        centres = (bars.edges[1:] + bars.edges[:-1]) / 2
        assert_allclose(np.interp(centres, x, y), bars.values, atol=0.12 * y.max())
        assert bars.values.max() < 0.2  # the tails have not squeezed the bulk into a few bins

    def test_discrete_probabilities(self, exact):
        [panel] = exact.plot("k").axes
        k, chances = panel.lines[0].get_data()
        assert_allclose(chances, stats.poisson.pmf(k, 3))
        assert_allclose([bar.get_height() for bar in panel.patches], chances, atol=0.015)

    def test_whole_figure(self, exact):
        figure = exact.plot()
        assert figure.get_suptitle().startswith("Validation: agrees")
        assert titles(figure) == [r"p[\$5 to \$10]", "p[<i>&]", "k", "c", "g", "lift"]
        assert legend_texts(figure) == ["MCMC draws", "exact posterior", "conjmc draws"]

    def test_given_draws_are_shown_and_not_the_closed_form(self, revalidate, draws):
        draws["grid"][..., 2, 1] += 3  # Normal(5, 1)
        draws["mu"][0, 0] = np.nan
        figure = revalidate(as_idata(draws)).plot(max_elements=2)
        assert titles(figure) == ["grid[c, right]\nfails location", "mu\nfails not finite"]
        assert "2 of 12, failures first" in figure.get_suptitle().replace("\n", " ")
        assert legend_texts(figure) == ["MCMC draws", "idata draws"]
        histograms = (patch.get_data() for patch in figure.axes[0].patches)
        means = [shares @ (edges[1:] + edges[:-1]) / 2 for shares, edges, _ in histograms]
        assert_allclose(means, [5, 8], atol=0.1)

    def test_lost_dependence_is_shown_as_a_pair(self, revalidate, draws):
        draws["tau"] = shuffled(draws["tau"])
        pair = revalidate(as_idata(draws)).plot(["mu", "total"]).axes[-1]
        assert (pair.get_xlabel(), pair.get_ylabel()) == ("mu", "tau")

    @pytest.mark.parametrize(
        "options", [{"var_names": "nu"}, {"var_names": []}, {"max_elements": 0}]
    )
    def test_bad_selection(self, healthy, options):
        with pytest.raises(ValueError, match=next(iter(options))):
            healthy.plot(**options)

    def test_html_keeps_names_as_text_and_sets_no_colour(self, exact):
        assert [row[0] for row in html_rows(exact)[1:]] == list(exact.table.index)
        assert "color" not in exact._repr_html_()

    def test_html_of_a_long_table_starts_with_the_worst(self, revalidate, draws):
        draws["grid"][..., 2, 1] += 1
        rows = html_rows(revalidate(as_idata(draws)))
        assert len(rows) == 11
        assert [rows[1][:2], rows[2][1]] == [["grid[c, right]", "fails"], "passes"]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "validate_builders.py"))


class TestBuildersScript:
    def test_every_builder_has_a_case_and_a_row_in_the_docs(self, script):
        builders = {name for name in models.__all__ if name.islower()}
        assert {case.builder for case in script["all_cases"]()} == builders
        page = (ROOT / "docs" / "validation.md").read_text(encoding="utf-8")
        assert all(f"| `{name}` |" in page for name in builders)

    def test_builder_without_a_case_fails(self, script, monkeypatch):
        monkeypatch.setattr(models, "__all__", [*models.__all__, "new"])
        monkeypatch.setattr(models, "new", build_model, raising=False)
        with pytest.raises(SystemExit, match="no case for new"):
            script["main"]([])

    def test_exit_status_follows_the_verdict(self, script, monkeypatch, capsys):
        p = np.random.default_rng(0).beta(1 + 10, 1 + 34, SIZE)  # 10 successes in 44
        monkeypatch.setattr(pm, "sample", sampling(az.from_dict({"posterior": {"p": p}})))
        script["main"](["beta_binomial"])
        assert capsys.readouterr().out.endswith("| agrees |\n")
        p += 0.05
        with pytest.raises(SystemExit, match="beta_binomial"):
            script["main"](["beta_binomial"])
        assert capsys.readouterr().out.endswith("| disagrees |\n")


class TestArrayStatistics:
    def test_ranks_match_scipy(self):
        rng = np.random.default_rng(0)
        first, second = rng.poisson(3, (1, 2, 10)), rng.poisson(4, (1, 3, 20))
        expected = (stats.rankdata(np.r_[first.ravel(), second.ravel()]) - 0.5) / 80 - 0.5
        assert_allclose(np.concatenate(pooled_ranks([first, second]), axis=None), expected, 1e-6)

    def test_large_offset_keeps_the_ranks(self):
        x = autoregressive(np.random.default_rng(0), 1, 2500)
        assert_allclose(pooled_ranks([1e9 + x / 1000])[0], pooled_ranks([x])[0], atol=1e-3)

    def test_rounding_is_no_difference(self):
        rng = np.random.default_rng(0)
        k = rng.poisson(3, (1, *SIZE))
        assert_array_equal(*pooled_ranks([k * 0.1, k / 10]))
        assert_array_equal(*pooled_ranks([k * 0.1, (k * 0.1).astype(np.float32)]))
        x = rng.standard_normal((5, *SIZE))
        assert not pooled_ranks([(x - x.mean(axis=0)).mean(axis=0, keepdims=True)])[0].any()
        assert pooled_ranks([x * 1e-20])[0].any()

    def test_duplicates_and_constants(self):
        rng = np.random.default_rng(0)
        x, y = autoregressive(rng, 1, 1000), autoregressive(rng, 1, 2500)
        reference = [y, np.concatenate([y, 1 - y, 0 * y])]
        assert not failures([x, np.concatenate([x, 1 - x, 0 * x])], reference)
        assert failures([shuffled(x), np.concatenate([x, 1 - x, 0 * x])], reference)

    @pytest.mark.parametrize("autocorrelations", [(0, -0.6), (0.9, 0.9)], ids=str)
    @pytest.mark.usefixtures("_usual_alarms")
    def test_false_alarms_are_rare(self, autocorrelations):
        # A true rate of 1% gives more than 5 in 80 about once in 6,000.
        assert false_alarms(5, *autocorrelations, runs=80) <= 5

    def test_single_errors_among_a_thousand_cauchy_elements(self):
        rng = np.random.default_rng(0)
        twins = rng.permutation(1000).reshape(2, 500)

        def sample(draws, autocorrelation):
            x = autoregressive(rng, 1000, draws, autocorrelation)
            x[twins[1]] = 0.4 * x[twins[0]] + np.sqrt(1 - 0.4**2) * x[twins[1]]
            return x

        candidate, reference = sample(1000, 0), sample(2500, 0.3)
        shifted, widened, detached = twins[0, :3]
        candidate[shifted] += 0.25
        candidate[widened] *= 1.2
        candidate[detached] = shuffled(candidate[detached])
        found = failures(
            *([np.tan(np.pi * special.ndtr(x) - np.pi / 2)] for x in (candidate, reference))
        )
        checks = {(o.check, unit[0]) for o in found for unit in (o.elements, o.partner) if unit}
        assert checks >= {("location", shifted), ("spread", widened), ("correlation", detached)}
        assert {element for _, element in checks} <= set(twins[:, :3].ravel())

    def test_dependence_shared_thinly_among_many_elements(self):
        rng = np.random.default_rng(0)

        def sample(draws):
            groups = autoregressive(rng, 300, draws)
            total = groups.sum(axis=0, keepdims=True) / np.sqrt(300)
            return [total + autoregressive(rng, 1, draws), groups]

        mean, groups = sample(1000)
        found = failures([shuffled(mean), groups], sample(2500))
        assert (range(1), range(1, 301)) in [(o.elements, o.partner) for o in found]

    def test_limited_reach_finds_matching_elements_and_hubs(self, monkeypatch):
        for name in "REACH", "BLOCK", "HUBS":
            monkeypatch.setattr(pair_selection, name, 4)
        rng = np.random.default_rng(0)

        def sample(draws):
            a, b, hub = np.split(autoregressive(rng, 81, draws), [40, 80])
            a[0] += hub[0]
            return [a, a + b, hub]

        a, b, hub = sample(1000)
        b[30] = shuffled(b[30])
        found = {(o.elements, o.partner) for o in failures([a, b, shuffled(hub)], sample(2500))}
        assert found >= {(range(30, 31), range(70, 71)), (range(1), range(80, 81))}


def test_importing_the_checks_does_not_import_arviz():
    script = (
        "import sys, pymc; before = set(sys.modules); import conjmc.checks; "
        "sys.exit(bool({'arviz_stats', 'matplotlib'} & (set(sys.modules) - before)))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_ctrl_c_that_pymc_catches_ends_the_validation(model, healthy, monkeypatch):
    def interrupted(**_):
        with contextlib.suppress(KeyboardInterrupt):
            signals.raise_signal(signals.SIGINT)
        return healthy.mcmc_idata.copy()

    monkeypatch.setattr(pm, "sample", interrupted)
    before = signals.signal(signals.SIGINT, signals.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            validate(model, idata=healthy.idata)
    finally:
        assert signals.signal(signals.SIGINT, before) is signals.default_int_handler


def test_the_reference_claims_no_route(healthy):
    assert "conjmc_route" not in healthy.mcmc_idata["posterior"].attrs


def test_a_lone_element_is_singular(revalidate, draws):
    assert revalidate(as_idata(draws), var_names="mu").reason.startswith("The only element matches")
