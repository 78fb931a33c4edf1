"""Rubin's rules and D1 against values recorded from R's mice 3.19.0."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import gpuimpute as gi

pytestmark = pytest.mark.filterwarnings("ignore:.* tables are too few")

ESTIMATES = [1.02, 0.87, 1.31, 0.95, 1.12]
VARIANCES = [0.041, 0.038, 0.052, 0.044, 0.040]

# (Q, U, n - k) and R's qbar, sqrt(t), df, fmi and qbar -+ qt(0.975, df) * sqrt(t).
RECORDED = [
    ((ESTIMATES, VARIANCES, None),
     (1.054, 0.27877589565814331, 20.045713138078469, 0.49472069523101592,
      0.47256867364360167, 1.6354313263563984)),
    ((ESTIMATES, VARIANCES, 23),
     (1.054, 0.27877589565814331, 7.406599410548921, 0.55303910114346133,
      0.4020652710077901, 1.70593472899221)),
    (([-250.5, -310.25], [12, 15], 498),
     (-280.375, 51.875301203944829, 0.71845743017571151, 0.99768159945607149,
      -2009.9533962200992, 1449.2033962200992)),
    (([3, 3, 3], [0.5, 0.6, 0.7], 49),
     (3, 0.774596669241483, 47.1153846153846, 0.0399079048349962,
      1.44181323008259, 4.55818676991741)),
    (([3, 3, 3], [0.5, 0.6, 0.7], np.inf),
     (3, 0.774596669241483, np.inf, 0, 1.48181842574201, 4.51818157425799)),
    (([3, 3.001, 3.002], [0.5, 0.6, 0.7], 49),
     (3.001, 0.774597529903971, 47.1152799092815, 0.0399101217478426,
      1.44281140758517, 4.55918859241483)),
]  # fmt: skip


@pytest.mark.parametrize(("arguments", "expected"), RECORDED)
def test_agrees_with_mice(arguments, expected):
    pooled = gi.pool(*arguments)
    found = (pooled.estimate, pooled.stderr, pooled.df, pooled.fmi, *pooled.interval)
    assert all(type(value) is float for value in found)
    assert found == pytest.approx(expected, rel=1e-9)


def test_vectors_and_covariance_matrices_pool_like_scalars():
    rng = np.random.default_rng(0)
    estimates, roots = rng.normal(size=(5, 3)), rng.normal(size=(5, 3, 3))
    matrices = roots @ roots.transpose(0, 2, 1)
    pooled = gi.pool(estimates, matrices, 40).to_frame()
    for k in range(3):
        alone = gi.pool(estimates[:, k], matrices[:, k, k], 40).to_frame()
        np.testing.assert_allclose(pooled.iloc[k], alone.iloc[0], rtol=1e-12)


def test_series_are_matched_by_label():
    estimates = [pd.Series({"a": 1.0, "b": 10.0}), pd.Series({"b": 12.0, "a": 2.0})]
    variances = [pd.Series({"b": 4.0, "a": 1.0})] * 2
    pooled = gi.pool(estimates, variances)
    assert pooled.to_frame()["estimate"].to_dict() == {"a": 1.5, "b": 11.0}
    np.testing.assert_allclose(pooled.stderr**2, [1 + 1.5 * 0.5, 4 + 1.5 * 2])
    assert "95% intervals" in repr(pooled)


def test_no_variance_at_all_gives_a_point():
    assert gi.pool([2, 2], [0, 0], 10).interval == (2, 2)
    assert gi.pool([1, 2], [0, 0], 10).interval == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1.0], [1.0]), "m >= 2"),
        (([1, 2], [1, 1, 1]), "variances has shape"),
        (([1, 2], [1, -1]), "squared standard errors"),
        (([1, np.nan], [1, 1]), "estimates holds a missing"),
        (([[1, 2], [1]], [1, 1]), "same length"),
        (([1, 2], [1, 1], 0), "df_complete=0"),
        (([pd.Series({"a": 1}), pd.Series({"b": 1})], [[1], [1]]), "same model"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(gi.InputError, match=message):
        gi.pool(*arguments)


def completed(k):
    """A table that R can make too, digit for digit."""
    i = np.arange(120)
    x = np.sin(i * 1.7) + np.where(i % 4 == 0, np.cos(i * k), 0)
    stage = (i + np.where(i % 7 == 0, k, 0)) % 3 + 1
    y = x + 0.2 * stage + 1.5 * np.sin(i * i)
    d, time = (y + 2 * np.cos(i * i * 3) > 0.5).astype(int), np.exp(-y / 2 + np.cos(i * i * 5))
    return pd.DataFrame({"x": x, "stage": stage.astype(str), "y": y, "d": d, "time": time})


TABLES = [completed(k) for k in range(1, 6)]


def lifelines_cox(table):
    fitter = pytest.importorskip("lifelines").CoxPHFitter()
    exact = {"precision": 1e-13, "r_precision": 1e-16, "step_size": 1.0}
    return fitter.fit(table, "time", "d", formula="stage + x", fit_options=exact)


# The p-values of stage 2, stage 3 and x from `summary(pool())`; then F, df and p from `D1`.
COX = ([0.971054526396914, 0.969298200419179, 3.84566328445259e-05],
       [0.000965080081954271, 38.7390241205257, 0.999035409476477])  # fmt: skip
MODELS = {
    "lm": (lambda t: smf.ols("y ~ stage + x", t).fit(),
           [0.244406128852106, 0.165754956349781, 3.94544610228836e-10],
           [1.1227184718702, 102.270583995872, 0.329370888542995]),
    "glm": (lambda t: smf.logit("d ~ C(stage) + x", t).fit(disp=0),
            [0.65189894787392, 0.70087534125958, 0.00220600977738639],
            [0.364786514479669, 57.213159385952, 0.695948058303271]),
    "coxph": (lambda t: smf.phreg("time ~ stage + x", t, status=t["d"]).fit(), *COX),
    "lifelines": (lifelines_cox, *COX),
}  # fmt: skip


@pytest.mark.parametrize("model", MODELS)
def test_p_values_and_the_joint_test_of_models_agree_with_mice(model):
    fit, p_values, joint = MODELS[model]
    close = 1e-6 if model == "lifelines" else 1e-8  # its own fits stop that far from R's
    pooled = gi.pool([fit(table) for table in TABLES])
    assert pooled.to_frame()["p_value"].iloc[-3:].tolist() == pytest.approx(p_values, rel=close)
    test = pooled.test("stage")
    assert (test.statistic, test.df[1], test.p_value) == pytest.approx(joint, rel=close)
    assert test == pooled.test(list(pooled.names[-3:-1]))


def test_a_joint_test_shows_its_figures_and_its_terms_as_text():
    estimates = [pd.Series(pair, ["<b>", "x"]) for pair in np.linspace([1, 2], [1.1, 1.9], 20)]
    test = gi.pool(estimates, [np.eye(2)] * 20).test(["<b>", "x"])
    assert (
        f"p = {test.p_value:.3g}" in repr(test) and f"p = {test.p_value:.3g}" in test._repr_html_()
    )
    assert "&lt;b&gt;, x" in test._repr_html_()


@pytest.mark.parametrize(
    ("m", "df_complete", "expected"),
    [
        (3, np.inf, (1.14834701578261, 765.242688497498, 0.317706521504011)),
        (3, None, (1.14834701578261, 4, 0.403547630325664)),
        (5, np.inf, (1.1227184718702, 1071.75301314805, 0.325776405869913)),
    ],
)
def test_each_formula_for_the_joint_degrees_of_freedom(m, df_complete, expected):
    fits = (smf.ols("y ~ stage + x", table).fit() for table in TABLES[:m])
    test = gi.pool(fits, df_complete=df_complete).test("stage")
    assert (test.statistic, test.df[1], test.p_value) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("df_complete", [None, 1, 3, 8, 100])
@pytest.mark.parametrize("m", [2, 3, 10])
@pytest.mark.parametrize("spread", [0, 0.1, 10])
def test_a_joint_test_exists_however_few_the_tables_or_rows(m, df_complete, spread):
    estimates = 1 + spread * np.random.default_rng(0).normal(size=(m, 2))
    test = gi.pool(estimates, [np.eye(2)] * m, df_complete).test([0, 1])
    assert 0 < test.p_value < 1 and 0 < test.df[1] <= max(df_complete or np.inf, 4)


@pytest.mark.parametrize(
    "fit",
    [
        lambda t: sm.OLS(t["y"].to_numpy(), t[["x", "d"]].to_numpy()).fit(),
        lambda t: smf.ols("y ~ x", t).fit(cov_type="cluster", cov_kwds={"groups": t.index // 6}),
        lambda t: smf.glm("d ~ x", t, family=sm.families.Poisson()).fit(),
        lambda t: smf.rlm("y ~ x", t).fit(),
        lambda t: smf.phreg("time ~ x", t, status=t["d"] * 0 + 1).fit(groups=t.index // 6),
        lambda t: smf.gee("y ~ x", t.index // 6, t).fit(),
        lambda t: smf.mnlogit("s ~ x + y", t.assign(s=t["stage"].astype(int))).fit(disp=0),
        lambda t: smf.mixedlm("w ~ x", t.assign(w=t.y + t.index // 20), groups=t.index // 20).fit(),
    ],
)
def test_copies_of_one_fit_pool_to_its_own_table(fit):
    one = fit(TABLES[0])
    pooled = gi.pool([one, fit(TABLES[0])])
    k = len(pooled.estimate)
    assert k == np.size(getattr(one, "fe_params", one.params))
    np.testing.assert_allclose(pooled.estimate, np.ravel(one.params, "F")[:k])
    np.testing.assert_allclose(pooled.stderr, np.ravel(one.bse, "F")[:k])
    assert pooled.df_complete == (19 if getattr(one, "cov_type", "") == "cluster" else one.df_resid)


def test_a_model_of_several_equations_keeps_each_estimate_with_its_error():
    fits = [sm.tsa.VAR(TABLES[0][["x", "y"]]).fit(1) for _ in range(2)]
    pooled = gi.pool(fits)
    for name, estimate, stderr in zip(pooled.names, pooled.estimate, pooled.stderr, strict=True):
        assert (estimate, stderr) == pytest.approx(
            (fits[0].params.loc[name], fits[0].bse.loc[name])
        )


@pytest.mark.parametrize(
    ("fitter", "options"),
    [
        ("CoxPHFitter", {"cluster_col": "unit"}),
        ("CoxPHFitter", {"robust": True}),
        ("WeibullAFTFitter", {"robust": True}),
        ("LogNormalAFTFitter", {}),
    ],
)
def test_lifelines_fits_pool_to_their_own_summaries(fitter, options):
    table = TABLES[0][["x", "time", "d"]][:60].assign(unit=np.arange(60) // 4)
    fitter = getattr(pytest.importorskip("lifelines"), fitter)
    fits = [fitter().fit(table, "time", "d", **options) for _ in range(2)]
    pooled = gi.pool(fits)
    own = fits[0].summary[["coef", "se(coef)"]]
    np.testing.assert_allclose(pooled.to_frame()[["estimate", "stderr"]], own)
    if options:  # The plain covariance must not stand in for the robust one.
        with pytest.raises(gi.InputError, match="robust or clustered"):
            pooled.test("x")


def test_the_monte_carlo_error_is_the_spread_over_repeated_imputations():
    repeats = [gi.pool(one, [1.0] * 10) for one in np.random.default_rng(0).normal(size=(300, 10))]
    stated = np.sqrt(np.mean([one.mc_error**2 for one in repeats]))
    assert stated == pytest.approx(np.std([one.estimate for one in repeats]), rel=0.1)


def test_too_few_tables_are_warned_of_and_enough_are_not():
    estimates, within = np.random.default_rng(0).normal(size=(200, 2)), np.eye(2)
    with pytest.warns(gi.GpuImputeWarning, match=r"3 tables are too few when .*fmi.* m=\d+"):
        pooled = gi.pool(5 * estimates[:3], [within] * 3)
    with pytest.warns(gi.GpuImputeWarning, match="too few for a reliable test of 2 terms"):
        pooled.test([0, 1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gi.pool(estimates, [within] * 200).test([0, 1])
        gi.pool(0.01 * estimates[:3], [within] * 3)


def test_a_notebook_shows_labels_as_text():
    page = gi.pool([pd.Series({"<b>": 1.0})] * 2, [[1.0]] * 2)._repr_html_()
    assert "&lt;b&gt;" in page and "mc_error" in page


def test_ratios_are_the_exponentials_and_interactions_are_no_levels():
    pooled = gi.pool([smf.logit("d ~ x * stage", table).fit(disp=0) for table in TABLES])
    logs, ratios = pooled.to_frame(), pooled.to_frame(exponentiate=True)
    ends = ["estimate", "low", "high"]
    pd.testing.assert_frame_equal(ratios, logs.assign(**np.exp(logs[ends])))
    assert pooled.test("stage").terms == ("stage[T.2]", "stage[T.3]")


def test_mistakes_with_models_are_named():
    fits = [smf.ols("y ~ stage + x", table).fit() for table in TABLES]
    pooled = gi.pool(fits)
    for call, message in [
        (lambda: gi.pool([fits[0]] * 3), "more than once"),
        (lambda: gi.pool([fit.model for fit in fits]), "OLS is not a fitted"),
        (lambda: gi.pool([1.0, 2.0]), r"pool\(estimates, variances\)"),
        (lambda: gi.pool(fits[0]), "pass a list"),
        (lambda: gi.pool([fits[0], smf.ols("y ~ x", TABLES[1]).fit()]), "same model"),
        (lambda: pooled.test(["grade"]), "no term 'grade'.*stage"),
        (lambda: pooled.test([]), "name the terms"),
        (lambda: gi.pool([[1, 2], [2, 3]], np.ones((2, 2))).test([0, 1]), "needs covariances"),
        (lambda: gi.pool([[1, 2], [2, 3]], np.ones((2, 2, 2))).test([0, 1]), "collinear"),
    ]:
        with pytest.raises(gi.InputError, match=message):
            call()
