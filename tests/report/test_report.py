import base64
import io
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi

NAMES = {"sex": "<script>", "body_mass_g": "$x^$", "bill_depth_mm": "くちばし\x01"}
PENGUINS = pd.read_csv("examples/penguins.csv").rename(columns=NAMES)
PENGUINS["<script>"] = PENGUINS["<script>"].replace({"male": "_$\\m$", "female": "</td>"})


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def plots(self):
        images = (a.partition(",")[2] for a in self.addresses if a.startswith("data:image/svg"))
        return [set(ElementTree.fromstring(base64.b64decode(i)).itertext()) for i in images]


def report(folder, table, imputer, **options):
    gi.impute_report(folder / "page.html", table, imputer.fit_transform(table), imputer, **options)
    return Page(folder / "page.html")


def rendered(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure


@pytest.mark.filterwarnings("error")
def test_the_page_keeps_text_as_typed_and_loads_nothing(tmp_path):
    page = report(tmp_path, PENGUINS, gi.AutoImputer(random_state=0, add_indicator=True))
    assert "script" not in page.tags and all(a.startswith("data:") for a in page.addresses)
    assert {"<script>", "$x^$", "くちばし\\x01"} <= set(page.texts)
    assert "Filled 19 of 19 gaps in 344 rows and 7 columns." in page.texts
    assert any(text.endswith("the errors are too low.") for text in page.texts)
    errors, gaps, distributions, *others = page.plots
    assert {"<script>", "$x^$"} <= errors and "$x^$ (0.6%)" in gaps and len(others) == 2
    assert {"$x^$", "_$\\m$", "</td>"} <= distributions


def test_the_verdict_names_weak_and_unfilled_columns(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    table = pd.DataFrame({"x": x, "twin": x, "noise": rng.normal(size=600)})
    table["id"] = [f"row {number}" for number in range(600)]
    table = table.mask(rng.random(table.shape) < [0.1, 0, 0.1, 0.1])
    text = " ".join(
        report(tmp_path, table, gi.AutoImputer(random_state=0), sampled_from=9000).texts
    )
    assert "in 1 of 2 columns" in text and re.search("placeholders[^.]*: noise[.]", text)
    assert "Gaps remain in: id." in text and "sample of the table's 9,000 rows" in text
    assert "Caution" not in text


@pytest.mark.parametrize(
    ("rows", "verdict"),
    [(np.eye(4), "no gaps"), (np.array([[1.5, 2], [np.nan, 3]]), "could not be measured")],
)
def test_pages_with_little_to_say(tmp_path, rows, verdict):
    assert verdict in " ".join(report(tmp_path, rows, gi.RoughImputer()).texts)


def test_a_wide_table_gives_a_small_page_that_lists_every_column(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(60, 500))).add_prefix("c")
    page = report(tmp_path, table.mask(rng.random(table.shape) < 0.3), gi.RoughImputer())
    assert set(table) <= set(page.texts)
    assert (tmp_path / "page.html").stat().st_size < 1_000_000


def test_the_evaluation_page_and_plot(tmp_path):
    table = pd.read_csv("examples/iris.csv")
    models = {"<b>$x^$": gi.NaiveBayes(), "tree": gi.DecisionTreeClassifier()}
    result = gi.select_model(models, table.iloc[:, :4], table.iloc[:, 4], random_state=0)
    gi.evaluate_report(tmp_path / "page.html", result)
    page = Page(tmp_path / "page.html")
    assert "b" not in page.tags and result.verdict in page.texts and "<b>$x^$" in page.plots[0]
    best = result.results[result.best]
    assert tuple(gi.plot_accuracy(best).axes[0].lines[1].get_xdata()) == best.interval


def test_calibration_and_roc_curves_are_those_of_scikit_learn(tmp_path):
    from sklearn.calibration import calibration_curve
    from sklearn.metrics import roc_auc_score

    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = np.where(X[:, 0] + rng.normal(size=400) > 0, "yes", "no")
    result = gi.estimate_accuracy(gi.NaiveBayes(), X, y, scoring=["auc", "brier"], random_state=0)
    chances = result["auc"].probabilities[:, 1]

    observed, predicted = calibration_curve(y == "yes", chances, n_bins=10, strategy="quantile")
    drawn = rendered(gi.plot_calibration(result)).axes[0].lines[0].get_data()
    np.testing.assert_allclose(drawn, [predicted, observed])
    false, true = rendered(gi.plot_roc(result)).axes[0].lines[0].get_data()
    area = np.diff(false) @ (true[1:] + true[:-1]) / 2
    assert area == pytest.approx(roc_auc_score(y == "yes", chances))

    gi.evaluate_report(tmp_path / "page.html", result)
    assert {"Calibration", "ROC curve"} <= set(Page(tmp_path / "page.html").texts)


def test_the_gap_plot_shows_the_tables_patterns():
    table = np.ones((10, 3)) * [2, 3, 4]
    table[:3, 2] = table[0, 0] = np.nan
    where, patterns = rendered(gi.plot_gaps(table)).axes
    np.testing.assert_array_equal(where.images[0].get_array() > 0, np.isnan(table).T[[2, 0]])
    assert patterns.images[0].get_array().tolist() == [[0, 1, 1], [0, 0, 1]]
    assert [label.get_text() for label in patterns.get_xticklabels()] == ["7", "2", "1"]


def test_distributions_are_drawn_in_each_columns_own_units():
    table = pd.DataFrame(
        {
            "count": pd.array([1000, 1001, 1001, 1002, None], "Int64"),
            "day": pd.to_datetime(["1970-01-11", "1970-01-12", None, "1970-01-12", "1970-01-13"]),
            "wait": pd.to_timedelta([1, 2, 3, None, 2], "min"),
            "same": [2.5, 2.5, np.nan, 2.5, 2.5],
        }
    )
    axes = rendered(gi.plot_distributions(table, gi.rough_fix(table))).axes
    for axis, median in zip(axes, (1001, 11, 120, 2.5), strict=True):
        shares, edges, _ = axis.patches[1].get_data()
        assert shares.max() == 1 and edges[shares.argmax()] <= median <= edges[shares.argmax() + 1]
    draws = gi.multiple_impute(table, 3)
    assert gi.plot_distributions(table, draws, ["wait"]).axes[0].get_title() == "wait\n1 filled"


@pytest.mark.parametrize("n_values", [7, 36])
def test_whole_numbers_held_as_floats_get_even_bars(n_values):
    table = pd.DataFrame({"x": [*np.tile(np.arange(1.0, n_values + 1), 3), np.nan]})
    (axis,) = gi.plot_distributions(table, table.fillna(4.0)).axes
    shares, edges, _ = axis.patches[0].get_data()
    assert shares == pytest.approx(1 / len(shares)) and edges[0] == 0.5


def test_error_plots_show_the_imputers_figures():
    imputer = gi.ProximityImputer(random_state=0).fit(PENGUINS)
    errors = imputer.errors_[imputer.errors_["n_filled"] > 0]
    bars = gi.plot_errors(imputer).axes[0].containers[1]
    np.testing.assert_allclose(bars.datavalues, sorted(errors["error"] / errors["baseline_error"]))
    line = gi.plot_passes(imputer).axes[0].lines[1]
    np.testing.assert_array_equal(line.get_ydata(), imputer.history_["relative_error"])


@pytest.mark.parametrize("label", [None, "<script>", "$x^$"])
def test_the_map_has_a_dot_for_every_row(label):
    y = None if label is None else PENGUINS[label]
    figure = rendered(gi.plot_proximity_map(PENGUINS, y, n_estimators=20))
    assert figure.axes[0].collections[0].get_offsets().shape == (344, 2)
    if label == "<script>":
        assert [t.get_text() for t in figure.legends[0].texts] == ["_$\\m$", "</td>", "missing"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gi.plot_errors(gi.AutoImputer()), "pass a fitted imputer"),
        (lambda: gi.plot_accuracy(0.9), "result is a float"),
        (lambda: gi.plot_distributions(PENGUINS, PENGUINS[:5]), "filled has 5 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(gi.InputError, match=message):
        call()


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['matplotlib'] = None; import gpuimpute; gpuimpute.plot_gaps"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'gpuimpute[plot]'" in run.stderr
