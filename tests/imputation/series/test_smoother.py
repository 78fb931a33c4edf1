"""The multivariate smoother, against the dense Gaussian formula and against known processes."""

import numpy as np
import pandas as pd
import pytest

import gpuimpute as gi
from gpuimpute.backend.cpu.backend import CpuBackend
from gpuimpute.backend.types import NUMPY
from gpuimpute.imputation.series.autoregression import (
    FILTER_UNIT,
    Autoregression,
    Stopping,
    interpolate,
    smooth,
)
from gpuimpute.imputation.series.estimation import choose_lags, fit_autoregression
from gpuimpute.imputation.series.seasons import find_season

SLOPES = np.array([[0.8, 0.15], [0.0, 0.7]])
NOISE = np.array([[0.3, 0.2], [0.2, 0.4]])
CONVERGED = Stopping(200, 1e-9)


def stationary_covariance():
    powers = [np.linalg.matrix_power(SLOPES, k) for k in range(200)]
    return sum(power.T @ NOISE @ power for power in powers)


def true_model():
    def whitening(covariance):
        return np.linalg.inv(np.linalg.cholesky(covariance)).T

    later = np.concatenate([np.eye(2), -SLOPES]) @ whitening(NOISE)
    filters = (whitening(stationary_covariance()), later)
    whole = (np.rint(matrix * FILTER_UNIT).astype(np.float32)[None] for matrix in filters)
    return Autoregression((1,), tuple(whole))


def simulate(n_times, rng):
    values = rng.multivariate_normal([0, 0], NOISE, n_times)
    for t in range(1, n_times):
        values[t] += values[t - 1] @ SLOPES
    return values


def dense_conditional(values):
    """The mean and covariance of the gaps, from the covariance of all the cells."""

    def between(s, t):
        ahead = stationary_covariance() @ np.linalg.matrix_power(SLOPES, abs(t - s))
        return ahead if s <= t else ahead.T

    lagged = {lag: between(0, lag) for lag in range(-len(values), len(values))}
    joint = np.block([[lagged[t - s] for t in range(len(values))] for s in range(len(values))])
    gaps = np.isnan(values).ravel()
    slopes = np.linalg.solve(joint[~gaps][:, ~gaps], joint[~gaps][:, gaps]).T
    return slopes @ values.ravel()[~gaps], joint[gaps][:, gaps] - slopes @ joint[~gaps][:, gaps]


def test_means_and_draws_follow_the_dense_gaussian_formula():
    rng, n_times, n_draws = np.random.default_rng(0), 24, 1500
    values = simulate(n_times, rng)
    values[:2, 0] = values[8:15, 1] = values[10:12, 0] = values[-3:] = np.nan
    mean, covariance = dense_conditional(values)

    copies, ages = np.tile(values, (n_draws, 1))[None], np.tile(np.arange(n_times), n_draws)
    start, gaps = interpolate(NUMPY, copies, ages), np.isnan(copies)
    means, draws = (
        smooth(CpuBackend(1), true_model(), start, gaps, ages, CONVERGED, noise)[gaps]
        for noise in (None, rng.standard_normal(copies.shape))
    )
    np.testing.assert_allclose(means.reshape(n_draws, -1)[0], mean, atol=2e-3)
    np.testing.assert_allclose(np.cov(draws.reshape(n_draws, -1).T), covariance, atol=0.08)


def test_the_fit_recovers_a_process_with_a_third_of_its_cells_missing():
    rng = np.random.default_rng(1)
    values = np.where(rng.random((6000, 2)) < 0.33, np.nan, simulate(6000, rng))
    found = fit_autoregression(values[None], np.arange(6000), (1,), rng).filters[-1][0]
    present, past = np.split(found / FILTER_UNIT, 2)
    np.testing.assert_allclose(-past @ np.linalg.inv(present), SLOPES, atol=0.05)
    np.testing.assert_allclose(np.linalg.inv(present @ present.T), NOISE, atol=0.04)


@pytest.mark.parametrize("period", [7, 12, 24])
def test_a_season_is_found_with_its_profile_despite_a_trend(period):
    rng, times = np.random.default_rng(period), np.arange(60.0 * period)
    profile = rng.normal(size=period)
    values = np.resize(profile, len(times)) + 0.01 * times + rng.normal(0, 0.2, len(times))
    season = find_season(times[1:], np.diff(values)[:, None], 1.0)
    assert season.profiles.shape[1] == period
    found = season.at(NUMPY, times[:period])[:, 0]
    np.testing.assert_allclose(found, profile - profile.mean(), atol=0.25)
    assert period in choose_lags(values[:, None], np.arange(len(times)))


def test_a_random_walk_has_no_season():
    times, steps = np.arange(2000.0), np.random.default_rng(0).normal(size=(2000, 3))
    assert not find_season(times, steps, 1.0).profiles.any()
    assert choose_lags(steps.cumsum(axis=0), np.arange(2000)) == (1, 2, 3)


def twinned_stations(n_stations, n_times, seed=0):
    """Stations come in pairs that nearly agree. The mean of all the others says little of one."""
    rng = np.random.default_rng(seed)
    shared = simulate(n_times * n_stations // 2, rng)[:, 0].reshape(-1, n_times)
    level = np.repeat(shared + 0.5 * shared[0], 2, axis=0).ravel()
    station, hour = np.divmod(np.arange(len(level)), n_times)
    level = level + station + rng.normal(0, 0.1, len(level))
    truth = pd.DataFrame({"station": station, "hour": hour, "level": level})
    outages = np.repeat(rng.random(len(level) // 12) < 0.08, 12)
    return truth, truth.assign(level=truth.level.mask(outages))


@pytest.mark.parametrize("wide", [False, True])
def test_an_outage_is_filled_from_the_station_that_resembles_it(wide):
    truth, table = twinned_stations(8, 600)
    keys = {"group": "station", "time": "hour"}
    if wide:
        truth, table = (
            t.pivot(index="hour", columns="station", values="level") for t in (truth, table)
        )
        truth, table, keys = truth.reset_index(), table.reset_index(), {"time": "hour"}
    filled = gi.impute(table, **keys, n_estimators=4, random_state=0)
    misses = (filled - truth).to_numpy()[table.isna().to_numpy()]
    # The median miss is about 0.4 from the mean of the other stations, and 0.6 from a line.
    assert np.median(np.abs(misses)) < 0.2


def test_draws_follow_the_twin_station_and_are_wider_for_a_station_without_one(tmp_path):
    """Two proper draws of a cell lie as far apart as one of them lies from the truth."""
    truth, table = twinned_stations(6, 480)
    gi.MultipleImputer(2, group="station", time="hour", max_iter=2, random_state=0).fit(table).save(
        tmp_path / "model"
    )
    imputer, gaps, spreads = gi.load(tmp_path / "model"), table.level.isna(), []
    for rows in (table, table.assign(station=table.station + 100)):
        first, second = (one.level[gaps] for one in imputer.transform(rows))
        spreads.append((first - second).abs().median())
        assert spreads[-1] == pytest.approx((first - truth.level[gaps]).abs().median(), rel=0.3)
    assert spreads[0] < 0.3 and spreads[1] > 0.6


def test_both_devices_smooth_alike(cuda):
    table = twinned_stations(4, 96)[1]
    options = {"group": "station", "time": "hour", "n_estimators": 1, "max_iter": 1}
    imputers = [gi.ColumnwiseImputer(**options, random_state=0, device=d) for d in ("cuda", "cpu")]
    found, expected = (imputer.fit_transform(table) for imputer in imputers)
    assert "network" in imputers[0].errors_.loc["level", "method"]
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
    pd.testing.assert_frame_equal(imputers[0].transform(table), expected, check_exact=True)
    keys = {"group": "station", "time": "hour", "max_iter": 1, "random_state": 0}
    found, expected = (gi.multiple_impute(table, 2, **keys, device=d)[1] for d in ("cuda", "cpu"))
    pd.testing.assert_frame_equal(found, expected, check_exact=True)
