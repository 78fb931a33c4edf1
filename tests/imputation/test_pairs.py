"""Every pair of features gives right answers, on tables whose true distribution is known.

Each feature adds columns to a table, with their rules. Every column depends on the complete column
`x`, plus normal noise of a known size. So the best possible error and the true spread of a draw are
known, and no second route through the package is needed as a reference.

One table holds several features. The tables are chosen so that each pair meets in one of them.
"""

from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from tests.cli.conftest import command  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::gpuimpute.GpuImputeWarning")
N_UNITS, N_STEPS = 12, 75
N = N_UNITS * N_STEPS
UNIT, STEP = np.divmod(np.arange(N), N_STEPS)
NOISE = 0.5
CLOSE = 1.3  # times the best error. A fill that ignored `x` would have 2.2 times that error.
QUICK = {"n_estimators": 8, "random_state": 0, "n_jobs": 1}


@dataclass
class Case:
    """A table, the truth behind it, and what must be so once it is filled."""

    rng: np.random.Generator
    truth: dict = field(default_factory=dict)
    table: dict = field(default_factory=dict)
    rules: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    # By column: the root mean squared error of the best possible fill.
    best_errors: dict = field(default_factory=dict)
    stays_empty: dict = field(default_factory=dict)  # by column, a mask of rows
    claims: list = field(default_factory=list)  # functions of a filled table, true in every row

    def __post_init__(self):
        self.x = self.truth["x"] = self.table["x"] = self.rng.normal(size=N)

    def noisy(self):
        return self.x + NOISE * self.rng.normal(size=N)

    def add(self, name, truth, best_error=None, gaps=None, **rule):
        gaps = self.rng.random(N) < 0.2 if gaps is None else gaps
        self.truth[name], self.table[name] = truth, np.where(gaps, np.nan, truth)
        if best_error:
            self.best_errors[name] = best_error
        if rule:
            self.rules[name] = rule

    def misses(self, name, values, rows):
        """The `values` of some `rows` less the truth. An angle's miss is the shorter way round."""
        misses = np.asarray(values, float) - self.truth[name][rows]
        period = self.rules.get(name, {}).get("period")
        return (misses + period / 2) % period - period / 2 if period else misses

    def filled_rows(self, name):
        stays = self.stays_empty.get(name, np.zeros(N, bool))
        return np.flatnonzero(np.isnan(self.table[name]) & ~stays)


def group(case):
    case.table["unit"], case.options["group"] = UNIT, "unit"
    case.add("level", case.noisy() + 3 * case.rng.normal(size=N_UNITS)[UNIT], NOISE)


def time(case):
    """Without groups, the units' stretches follow each other as one series."""
    case.table["t"], case.options["time"] = np.arange(N), "t"
    case.add("walk", case.rng.normal(size=N).cumsum(), 0.8)


def only_if(case):
    asked = case.rng.random(N) < 0.7
    case.table["asked"], case.stays_empty["answer"] = asked * 1, ~asked
    gaps = ~asked | (case.rng.random(N) < 0.25)
    case.add("answer", case.noisy(), NOISE, gaps, only_if="asked == 1")


def bounds(case):
    case.table["cap"] = case.x + 1
    case.add("capped", np.minimum(case.noisy(), case.x + 1), NOISE, max="cap")
    case.claims.append(lambda t: t.capped <= t.cap)


def equals(case):
    first, second = case.noisy(), case.noisy()
    case.add("first", first)
    case.add("second", second)
    case.add("both", first + second, equals="first + second")
    case.claims.append(lambda t: abs(t["first"] + t.second - t.both) < 1e-9)

    def gives_back_a_single_gap(t):
        n_gaps = sum(np.isnan(case.table[name]) for name in ("first", "second", "both"))
        return (n_gaps > 1) | (abs(t["first"] - first) < 1e-6)

    case.claims.append(gives_back_a_single_gap)


def below(case):
    dose = case.noisy()
    case.add("dose", dose, gaps=dose < -0.5, below=-0.5)
    case.claims.append(lambda t: (t.dose < -0.5) == (dose < -0.5))
    case.claims.append(lambda t: abs(t.dose.mean() - dose.mean()) < 0.05)


def codes(case):
    case.add("coded", case.noisy(), NOISE, missing=[-99])


def period(case):
    case.add("bearing", 40 * case.noisy() % 360, 40 * NOISE, period=360)
    case.claims.append(lambda t: t.bearing.between(0, 360))


def one_of(case):
    names, job = ["job_a", "job_b", "job_c"], np.digitize(case.noisy(), [-0.5, 0.5])
    gaps = case.rng.random(N) < 0.2
    for level, name in enumerate(names):
        case.add(name, (job == level) * 1.0, gaps=gaps, one_of="job")
    case.claims.append(lambda t: t[names].sum(axis=1) == 1)
    # A guess would be right in a third of the gaps, and a draw from the true chances in 0.58.
    case.claims.append(lambda t: (t[names].to_numpy().argmax(axis=1) == job)[gaps].mean() > 0.45)


def estimate(case):
    case.add("typical", case.noisy(), NOISE, estimate="median")


def monotone(case):
    case.add("meter", case.rng.exponential(size=N).cumsum(), monotone="increasing")
    case.claims.append(lambda t: t.meter.groupby(UNIT).diff().fillna(0) >= 0)
    case.claims.append(lambda t: np.median(abs(t.meter - case.truth["meter"])[STEP > 0]) < 1)


def max_gap(case):
    case.stays_empty["probe"] = (UNIT % 4 == 1) & (STEP // 15 == 2)
    case.add("probe", case.noisy(), NOISE, case.stays_empty["probe"] | (STEP % 6 == 2), max_gap=4)


FEATURES = [group, time, only_if, bounds, equals, below, codes, period, one_of, estimate]
FEATURES += [monotone, max_gap]


# The features are dealt into four hands, and a table takes two hands. Single fills take all six
# such tables, in which every two features meet. Each other route takes two tables that hold all
# the features between them.
HANDS = [FEATURES[k::4] for k in range(4)]


def with_hands(*pairs):
    tables = [HANDS[first] + HANDS[second] for first, second in pairs]
    for features in tables:
        if time not in features and (monotone in features or max_gap in features):
            features.append(time)
    names = ["-".join(feature.__name__ for feature in features) for features in tables]
    return pytest.mark.parametrize("case", tables, ids=names, indirect=True)


@pytest.fixture
def case(request):
    case = Case(np.random.default_rng([FEATURES.index(feature) for feature in request.param]))
    case.add("plain", case.noisy(), NOISE)
    for feature in request.param:
        feature(case)
    case.frame = pd.DataFrame(case.table)
    if "coded" in case.frame:
        case.frame["coded"] = case.frame.coded.fillna(-99)
    # Nothing may rest on the order in which the rows come.
    case.frame = case.frame.sample(frac=1, random_state=0)
    case.options["rules"] = case.rules
    return case


def root_mean_square(misses):
    return np.sqrt(np.mean(misses**2))


def check_table(case, filled):
    """Check what holds for fills and draws alike, and return each column's error."""
    filled = filled.sort_index()
    for name, given in case.table.items():
        known = ~np.isnan(given)
        np.testing.assert_array_equal(filled[name][known], given[known], name)
        np.testing.assert_array_equal(filled[name].isna(), case.stays_empty.get(name, False), name)
    for claim in case.claims:
        assert np.all(claim(filled)), f"the claim in line {claim.__code__.co_firstlineno}"
    rows = {name: case.filled_rows(name) for name in case.best_errors}
    return {
        name: root_mean_square(case.misses(name, filled[name][at], at)) for name, at in rows.items()
    }


@with_hands(*combinations(range(4), 2))
def test_fills_are_nearly_the_best_and_state_their_error(case):
    imputer = gi.AutoImputer(**case.options, **QUICK)
    for name, error in check_table(case, imputer.fit_transform(case.frame)).items():
        assert error < CLOSE * case.best_errors[name], name
        assert 1 / 1.4 < imputer.errors_.error[name] / error < 1.4, name


@with_hands((0, 2), (1, 3))
def test_draws_have_the_true_spread(case):
    """A draw and the truth are two values of one distribution, so they differ by root 2 of it."""
    draws = gi.multiple_impute(case.frame, 2, **case.options, random_state=0, n_jobs=1)
    first, second = (one.sort_index() for one in draws)
    for name, error in check_table(case, draws[0]).items():
        assert error < CLOSE * np.sqrt(2) * case.best_errors[name], name
        rows = case.filled_rows(name)
        apart = case.misses(name, first[name][rows], rows) - case.misses(
            name, second[name][rows], rows
        )
        assert 1 / 1.35 < root_mean_square(apart) / error < 1.35, name


@with_hands((0, 3), (1, 2))
def test_intervals_cover_the_truth(case):
    explanation = gi.explain_fills(case.frame, **case.options, **QUICK)
    found, shares = explanation.intervals(list(case.best_errors), confidence=0.8), []
    for name, one in found.groupby("column"):
        rows = case.frame.index.to_numpy()[one.row]
        np.testing.assert_array_equal(np.sort(rows), case.filled_rows(name))
        low, high = case.misses(name, one.low, rows), case.misses(name, one.high, rows)
        shares.append(np.mean((low <= 0) & (high >= 0)))
        assert 0.62 < shares[-1] < 0.95, name
        # The width rests on about 70 hidden cells in a series, and can be far off by chance.
        best_width = 2 * 1.28 * case.best_errors[name]  # This holds 80% of a normal error.
        assert np.median(high - low) < 1.6 * best_width, name
    assert np.mean(shares) == pytest.approx(0.8, abs=0.08)


@with_hands((0, 1), (2, 3))
def test_a_file_is_filled_nearly_as_well_as_can_be(case, command):  # noqa: F811
    case.frame.to_csv("in.csv", index=False)
    lines = [
        f"{name}.{key} = {value!r}"
        for name, rule in case.rules.items()
        for key, value in rule.items()
    ]
    Path("rules.toml").write_text("\n".join(lines))
    roles = [f"--{role}={case.options[role]}" for role in ("group", "time") if role in case.options]
    command(
        "impute in.csv -o out.csv --rules rules.toml --seed 0 --method columnwise --strict", *roles
    )
    filled = pd.read_csv("out.csv", dtype=str).map(float).set_index(case.frame.index)
    for name, error in check_table(case, filled).items():
        assert error < CLOSE * case.best_errors[name], name


@pytest.mark.parametrize("roles", [{"time": "t"}, {"group": "site"}], ids=str)
def test_the_rough_method_states_the_error_of_its_own_fills(roles):
    site = np.arange(600) // 20
    truth = 10 * site + np.random.default_rng(0).normal(size=600)
    table = pd.DataFrame({"t": range(600), "site": site, "v": truth})
    table.loc[3::7, "v"] = np.nan
    imputer = gi.RoughImputer(**roles, random_state=0)
    misses = (imputer.fit_transform(table).v - truth)[table.v.isna()]
    assert imputer.errors_.error["v"] == pytest.approx(np.sqrt((misses**2).mean()), rel=0.4)
