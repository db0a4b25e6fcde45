"""The same table gives the same result through every entry point, however it is held."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import conjmc
from conjmc import models
from tests import containers
from tests.containers import ARRAYS, COLUMNS, MAPPINGS, MATRICES, TABLES

pytestmark = pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")

NAMED = TABLES | MAPPINGS | MATRICES
EVERY = NAMED | ARRAYS
FEATURES, ARMS, ROWS = ["age", "dose", "mass"], ["b", "c", "a"], 12
RNG = np.random.default_rng(0)
CLEAN = pd.DataFrame(RNG.normal(size=(ROWS, 3)) * [1, 10, 100], columns=FEATURES)
CLEAN["age"] = RNG.integers(20, 70, ROWS)
CLEAN["y"] = CLEAN @ [0.1, 0.2, 0.03] + RNG.normal(size=ROWS)
CLEAN["arm"] = np.resize(ARMS, ROWS)
CLEAN["smokes"] = np.resize([True, False, False, True, True], ROWS)
CLEAN["rating"] = np.resize([1, 2, 5, 5], ROWS)
ANSWERS = ["arm", "smokes", "rating"]

few = settings(
    max_examples=3, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)
some_rows = st.lists(st.integers(0, ROWS - 1), min_size=1, max_size=3, unique=True)
shuffles = st.integers(0, 2**16).map(np.random.default_rng)


def with_gaps(frame, rows, names):
    """As pandas reads a file with empty cells."""
    return frame.assign(**{name: frame[name].drop(rows).reindex(frame.index) for name in names})


def held(container, frame, rng):
    """With its columns in any order, if the container names them."""
    return EVERY[container](frame if container in ARRAYS else frame[rng.permutation(list(frame))])


def regression(dims):
    with pm.Model(coords={"arm": ARMS} | ({"feature": FEATURES} if dims else {})) as model:
        w = pm.Normal("w", shape=3, dims="feature" if dims else None)
        mean = pm.Data("x", np.empty((0, 3))) @ w
        mean += pm.Normal("a", dims="arm")[pm.Data("arm_of_row", np.empty(0, int))]
        pm.Normal("y", mean, 1, observed=np.empty(0))
    return model


def design_of(frame):
    return np.column_stack([frame[FEATURES], *(frame["arm"] == arm for arm in ARMS)]).astype(float)


def ridge(frame):
    design = design_of(frame)
    return np.linalg.solve(design.T @ design + np.eye(6), design.T @ frame["y"])


@pytest.fixture(scope="module", params=[True, False], ids=["dims", "no dims"])
def started(request):
    batch = {"x": CLEAN[FEATURES], "y": CLEAN["y"], "arm_of_row": CLEAN["arm"]}
    return conjmc.posterior(regression(request.param)).update(batch)


@pytest.mark.parametrize("container", EVERY)
@few
@given(rows=some_rows, rng=shuffles, column=st.sampled_from(list(COLUMNS)))
def test_update_and_predictive(started, container, rows, rng, column):
    gappy = with_gaps(with_gaps(CLEAN, rows, ["y"]), rows[:1], [*FEATURES, "arm"])
    batches = [
        {
            "x": held(container, gappy[FEATURES], rng),
            "y": COLUMNS[column](gappy["y"]),
            "arm_of_row": COLUMNS[column](gappy["arm"]),
        }
    ]
    new = [
        {"x": held(container, CLEAN[FEATURES], rng), "arm_of_row": COLUMNS[column](CLEAN["arm"])}
    ]
    if container in TABLES:  # the log as it is, with its spare columns
        batches.append(held(container, gappy.rename(columns={"arm": "arm_of_row"}), rng))
        new.append(held(container, CLEAN.rename(columns={"arm": "arm_of_row"}), rng))
    expected = ridge(pd.concat([CLEAN, CLEAN.drop(rows)]))
    for batch, data in zip(batches, new, strict=True):
        post = started.update(batch)
        assert_allclose([*post["w"].mean(), *post["a"].mean()], expected, atol=1e-9)
        assert_allclose(post.predictive("y", data).mean(), design_of(CLEAN) @ expected, atol=1e-8)


def stored(model, name, labels=None):
    """A builder's data, with its columns in the order of `labels` if it has any."""
    values, coord = model[name].get_value(), model.coords.get("feature")
    return values[:, [coord.index(x) for x in labels]] if labels and coord != (0, 1, 2) else values


@pytest.mark.parametrize("container", EVERY)
@few
@given(rows=some_rows, rng=shuffles, column=st.sampled_from(list(COLUMNS)))
def test_builders(container, rows, rng, column):
    gappy, kept = with_gaps(CLEAN, rows, [*FEATURES, "y"]), CLEAN.drop(rows)
    table = held(container, gappy[FEATURES], rng)
    model = models.linear_regression(table, COLUMNS[column](gappy["y"]))
    assert_array_equal(stored(model, "x", FEATURES), kept[FEATURES])
    assert_array_equal(stored(model, "y_data"), kept["y"])
    assert_array_equal(stored(models.normal_wishart(table), "y_data", FEATURES), kept[FEATURES])
    assert_array_equal(stored(models.ppca(table, 1), "x_data", FEATURES), kept[FEATURES])


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("name", ANSWERS)
def test_labels_of_any_type(name, column):
    y, kept = COLUMNS[column](with_gaps(CLEAN, [0, 7], [name])[name]), CLEAN[name].drop([0, 7])
    post = conjmc.posterior(models.dirichlet_categorical(y)).update({"y": y})
    expected = (2 * kept.value_counts() + 1) / (2 * len(kept) + kept.nunique())
    assert post.mean()["p"].to_series().to_dict() == pytest.approx(expected.to_dict())


@pytest.fixture(scope="module")
def pls():
    return models.PLS(1, 1, draws=10, tune=10, random_state=0).fit(CLEAN[FEATURES], CLEAN["y"])


@pytest.mark.parametrize("container", EVERY)
@few
@given(rows=some_rows, rng=shuffles)
def test_gaussian_estimators(pls, container, rows, rng):
    gappy = with_gaps(with_gaps(CLEAN, rows, ["age"]), rows[:1], ["mass"])[FEATURES]
    table, plain = held(container, gappy, rng), gappy.to_numpy()
    assert_allclose(pls.predict(table), pls.predict(plain))
    assert_allclose(pls.transform(table), pls.transform(plain))
    filled = pls.impute(table)
    assert type(filled) is type(table)
    names = list(table["column"].values) if container in MATRICES else FEATURES
    assert_allclose(containers.as_frame(filled, names)[FEATURES].astype(float), pls.impute(plain))


@pytest.fixture(scope="module")
def survey():
    quick = {"draws": 10, "tune": 10, "chains": 1, "progressbar": False, "tolerance": 1}
    return models.CategoricalPCA(1, **quick, random_state=0).fit(CLEAN[ANSWERS])


@pytest.mark.parametrize("container", [*TABLES, *MAPPINGS, *MATRICES, "array", "lists"])
@few
@given(rows=some_rows, rng=shuffles)
def test_categorical_estimator(survey, container, rows, rng):
    gappy = with_gaps(with_gaps(CLEAN, rows, ["arm"]), rows[:1], ["smokes"])[ANSWERS]
    gappy = with_gaps(gappy, rows[1:], ["rating"])
    table = held(container, gappy, rng)
    assert_array_equal(survey.transform(table), survey.transform(gappy))
    filled = survey.impute(table)
    assert type(filled) is type(table)
    names = list(table["column"].values) if container in MATRICES else ANSWERS
    found = containers.as_frame(filled, names)[ANSWERS]
    assert found.to_dict("list") == survey.impute(gappy).to_dict("list")


def test_impute_keeps_the_types_of_columns(survey, pls):
    schema = {"arm": pl.Enum(["z", *ARMS]), "smokes": pl.Boolean, "rating": pl.UInt8}
    answers = pl.from_pandas(with_gaps(CLEAN, [1], ANSWERS)[ANSWERS]).cast(schema)
    for table in (answers, answers.cast({"arm": pl.Categorical}), answers.cast({"arm": pl.String})):
        assert survey.impute(table).schema == table.schema
    numbers = pl.from_pandas(with_gaps(CLEAN, [1], ["dose"])[FEATURES]).cast({"dose": pl.Float32})
    for table in (numbers, numbers.to_arrow()):
        assert pls.impute(table).schema == table.schema
    _, y = pls.impute(numbers, pl.Series("y", [None, *CLEAN["y"][1:]]))
    assert (y.name, y.null_count(), y[1]) == ("y", 0, CLEAN["y"][1])
    assert isinstance(pls.impute(numbers, pa.array([None, *CLEAN["y"][1:]]))[1], pa.Array)


@pytest.mark.parametrize("container", [*TABLES, *MAPPINGS])
def test_a_fault_is_named_with_its_column(started, pls, container):
    text = NAMED[container](CLEAN[FEATURES].assign(dose=CLEAN["arm"]))
    renamed = NAMED[container](CLEAN[FEATURES].rename(columns={"dose": "Dose"}))
    calls = [
        pls.predict,
        lambda x: started.update({"x": x, "y": CLEAN["y"], "arm_of_row": "a"}),
        lambda x: started.predictive("y", {"x": x, "arm_of_row": "a"}),
    ]
    for call in (*calls, lambda x: models.linear_regression(x, CLEAN["y"]), models.normal_wishart):
        with pytest.raises(
            ValueError, match=r"Column 'dose' of `[xXy]` must hold real numbers.*'b'"
        ):
            call(text)
    for call in calls:
        with pytest.raises(ValueError, match="'Dose' differs from 'dose' only in case"):
            call(renamed)
    with pytest.raises(ValueError, match=r"`x` has a missing value in column\(s\) \['mass'\]"):
        models.linear_regression(
            NAMED[container](with_gaps(CLEAN, [2], ["mass"])[FEATURES]), CLEAN.y
        )


@pytest.mark.parametrize("odd", ["Yes", " yes", "YES\N{NO-BREAK SPACE}"])
def test_levels_that_look_alike_are_named(odd):
    answers = ["yes", "no", odd, "no"]
    for build in (models.dirichlet_categorical, lambda y: models.categorical_pca({"q": y}, 1)):
        with pytest.raises(ValueError, match="differ only in case or outer spaces") as caught:
            build(answers)
        assert repr(sorted([odd, "yes"])) in str(caught.value)
    assert len(models.dirichlet_categorical(pd.Categorical(answers)).coords["category"]) == 3
    post = conjmc.posterior(models.dirichlet_categorical(["yes", "no"]))
    with pytest.raises(ValueError, match="differs from 'yes' only in case or outer spaces"):
        post.update({"y": [odd]})


LONG = pd.DataFrame(
    {
        "shop": np.repeat(np.arange(ROWS), 2),
        "size": pd.cut(np.tile([1, 5], ROWS), [0, 2, 9]),
        "day": np.tile(pd.date_range("2020-01-01", periods=2), ROWS),
        "sales": RNG.normal(size=2 * ROWS),
    }
)


@pytest.mark.parametrize("aggfunc", ["mean", ["mean"]])
@pytest.mark.parametrize("column", ["size", "day"])
def test_columns_from_a_pivot_table(column, aggfunc):
    wide = LONG.pivot_table("sales", "shop", column, aggfunc=aggfunc)
    y = wide @ np.array([1, 3]) + 1e-3 * CLEAN["y"]
    model = models.linear_regression(wide, y)
    draws = conjmc.sample(model=model, random_seed=0)["posterior"]["w"]
    assert_allclose(draws.mean(["chain", "draw"]), [1, 3], atol=0.05)
    post = conjmc.posterior(model).update({"x": wide.iloc[:, ::-1], "y": y})
    assert_allclose(post.predictive("y", {"x": wide.iloc[:, ::-1]}).mean(), y, atol=0.05)
    assert len(post.summary(var_names="w")) == 2
    fit = models.PPCA(1, draws=5, tune=5, random_state=0).fit(wide)
    assert_allclose(fit.transform(wide.iloc[:, ::-1]), fit.transform(wide))


def test_a_model_whose_coords_are_a_pivot_table_s_columns():
    wide = LONG.pivot_table("sales", "shop", "day", aggfunc=["mean"])
    with pm.Model(coords={"cell": wide.columns}):
        pm.Normal("y", pm.Normal("mu", dims="cell"), 1, observed=wide)
        assert conjmc.sample(5)["posterior"]["mu"].shape == (4, 5, 2)
        post = conjmc.posterior().update({"y": wide.iloc[:, ::-1]})
    assert_allclose(post["mu"].mean(), 2 * wide.sum() / (2 * ROWS + 1))
