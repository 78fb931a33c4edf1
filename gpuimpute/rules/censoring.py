"""Gaps that are known to lie beyond a limit, such as a detection limit.

Each such column, or its logarithm, is normal around a linear function of the other columns and of
a few factors that the censored columns share. It is fitted by EM on a sample, on the host. A fill
is the mean of that normal beyond the limit.

Arrays of values are (n, q), in the columns' own units, with NaN at the gaps. `limits` is NaN where
a gap may lie on either side.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

from gpuimpute.backend.types import Array
from gpuimpute.storage import checks
from gpuimpute.tags import stored

_MOST_FACTORS, _MOST_FEATURES, _MOST_LEVELS = 24, 32, 8
_ROWS_A_FEATURE = 8
_ALONE_STEPS, _FIT_STEPS, _FILL_STEPS = 40, 60, 40
_MANY_COLUMNS = 20  # which then share a scale, and a prior on their spread
_FARTHEST = 60.0  # standard deviations
# On these grids every sum of products is exact, so neither the device nor the batch changes it.
_VALUE_GRID, _WEIGHT_GRID = 2.0**16, 2.0**20
_TABLE = np.arange(-40 * 64, 10 * 64 + 2) / 64
_MILLS = np.exp(-(_TABLE**2) / 2 - log_ndtr(_TABLE)) / np.sqrt(2 * np.pi)


@stored("censoring")
@dataclass(frozen=True)
class Censoring:
    """The model of q columns, with c features and k factors. Arrays are float64, on the host."""

    signs: np.ndarray  # (q,): 1 if the gaps lie below the limit, -1 if above
    logs: np.ndarray  # (q,): 1 if the logarithm is modelled
    centres: np.ndarray  # (q,)
    scales: np.ndarray  # (q,)
    features: np.ndarray  # (c, 4): a column of the matrix, its level or -1, a centre and a scale
    slopes: np.ndarray  # (1 + c, q)
    loadings: np.ndarray  # (k, q)
    noise: np.ndarray  # (q,) variances

    def fill(self, values: Array, limits: Array, matrix: Array, xp: Any) -> Array:
        """`values` with the expected value in each gap. `matrix` is the rows' encoded matrix."""
        return self._restore(self._expect(values, limits, matrix, xp).scores, values, xp)

    def draw(
        self, values: np.ndarray, limits: np.ndarray, matrix: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """As `fill`, on the host, with a random value in each gap: a Gibbs chain from the means."""
        state, (weights, spread) = self._expect(values, limits, matrix, np), self._posterior()
        known, deviations = _design(self.features, matrix, np) @ self.slopes, np.sqrt(self.noise)
        root, cells = np.linalg.cholesky(spread), (state.rows, state.columns)
        for _ in range(_FILL_STEPS if len(root) else 1):
            factors = (state.scores - known) @ weights
            factors += rng.normal(size=factors.shape) @ root.T
            means, deviation = (known + factors @ self.loadings)[cells], deviations[state.columns]
            below = log_ndtr((state.limits - means) / deviation) - rng.exponential(size=len(means))
            state.scores[cells] = means + deviation * ndtri_exp(below)
        return self._restore(state.scores, values, np)

    def check(self, n_censored: int, n_columns: int) -> None:
        q, (c, k) = n_censored, (len(self.features), len(self.loadings))
        shapes = {"features": (c, 4), "slopes": (1 + c, q), "loadings": (k, q)}
        for name in (item.name for item in fields(self)):
            checks.check_finite(getattr(self, name), shapes.get(name, (q,)), name)
        checks.check_indices(self.features[:, 0], n_columns, "features")
        positive = np.concatenate([self.scales, self.noise, self.features[:, 3]]) > 0
        checks.require(positive.all() and k <= _MOST_FACTORS, "scales")

    def _scores(self, values: Array, xp: Any) -> Array:
        signs, logs, centres, scales = map(
            xp.asarray, (self.signs, self.logs, self.centres, self.scales)
        )
        with np.errstate(all="ignore"):
            values = xp.where(logs > 0, xp.log(xp.maximum(values, 1e-300)), values)
            return _on_grid(xp.clip((signs * values - centres) / scales, -_FARTHEST, _FARTHEST), xp)

    def _restore(self, scores: Array, values: Array, xp: Any) -> Array:
        found = (scores * xp.asarray(self.scales) + xp.asarray(self.centres)) * xp.asarray(
            self.signs
        )
        # Single precision hides the last bits of exp, in which the devices differ.
        powers = xp.exp(xp.clip(found, -85.0, 85.0)).astype(np.float32).astype(np.float64)
        found = xp.where(xp.asarray(self.logs > 0), powers, found)
        return xp.where(xp.isnan(values), found, values)

    def _posterior(self) -> tuple[np.ndarray, np.ndarray]:
        """The (q, k) weights that give a row's factors, and the (k, k) covariance about them."""
        scaled = self.loadings / self.noise
        spread = np.linalg.inv(np.eye(len(scaled)) + scaled @ self.loadings.T)
        return scaled.T @ spread, spread

    def _expect(self, values: Array, limits: Array, matrix: Array, xp: Any) -> _State:
        state = _State(self._scores(values, xp), self._scores(limits, xp), xp)
        known = _design(self.features, matrix, xp) @ xp.asarray(
            _on_grid(self.slopes, np, _WEIGHT_GRID)
        )
        state.update(self, known, _FILL_STEPS if len(self.loadings) else 1)
        return state


class _State:
    """Standardised values, with the current mean and variance of each gap."""

    def __init__(self, scores: Array, limits: Array, xp: Any) -> None:
        self.xp, (self.rows, self.columns) = xp, xp.nonzero(xp.isnan(scores))
        limits = limits[self.rows, self.columns]
        self.limits = xp.where(xp.isnan(limits), 1e6, limits)
        self.scores, self.variances = scores.copy(), xp.zeros(len(limits))
        self.scores[self.rows, self.columns] = xp.minimum(self.limits, 0.0)

    def update(self, model: Censoring, known: Array, n_steps: int) -> None:
        """Move each gap towards its mean beyond the limit, given the rest of its row."""
        xp, cells = self.xp, (self.rows, self.columns)
        weights, loadings = (
            _on_grid(part, np, _WEIGHT_GRID) for part in (model._posterior()[0], model.loadings)
        )
        own = np.clip((weights * loadings.T).sum(axis=1), 0, 0.999)  # a cell's pull on its estimate
        own, noise = (xp.asarray(part)[self.columns] for part in (own, model.noise))
        weights, loadings, table = map(xp.asarray, (weights, loadings, _MILLS))
        deviations, step = xp.sqrt(noise / (1 - own)), xp.minimum(1.5 * (1 - own), 1.0)
        for _ in range(n_steps):
            residuals = _on_grid(self.scores - known, xp)
            shared = (_on_grid(residuals @ weights, xp) @ loadings)[cells]
            means = known[cells] + (shared - own * residuals[cells]) / (1 - own)
            reach = (self.limits - means) / deviations
            place = (xp.clip(reach, -40, 10) + 40) * 64
            at = place.astype(np.int64)
            ratio = (
                table[at] + (table[at + 1] - table[at]) * (place - at) + xp.maximum(-40 - reach, 0)
            )
            self.scores[cells] += step * (means - deviations * ratio - self.scores[cells])
        self.variances = deviations**2 * xp.clip(1 - ratio * (ratio + reach), 0, 1)


def _on_grid(values: Array, xp: Any, grid: float = _VALUE_GRID) -> Array:
    return xp.rint(values * grid) / grid


def _design(features: np.ndarray, matrix: Array, xp: Any) -> Array:
    """(n, 1 + c): ones, and the standardised features with 0 for a gap."""
    columns, levels, centres, scales = (
        xp.asarray(np.ascontiguousarray(part)) for part in features.T
    )
    values = matrix[:, columns.astype(np.int64)]
    scores = (xp.where(levels < 0, values, values == levels) - centres) / scales
    scores = xp.where(xp.isnan(values), 0.0, xp.clip(scores, -_FARTHEST, _FARTHEST))
    return xp.concatenate([xp.ones((len(matrix), 1)), _on_grid(scores, xp)], axis=1)


def fit_censoring(
    values: np.ndarray,
    limits: np.ndarray,
    signs: np.ndarray,
    matrix: np.ndarray,
    n_levels: np.ndarray,
    allowed: np.ndarray,
    shares: np.ndarray,
    weights: np.ndarray,
) -> Censoring:
    """Fit the model to rows with these `weights`.

    `allowed` is (q, p) bool: the columns of `matrix` that may inform each censored column.
    `shares` is (q,) bool: whether the censored columns may inform this one, and it them.
    """
    model = _alone(values, limits, signs, weights)
    state = model._expect(values, limits, matrix, np)
    features = _choose_features(matrix, n_levels, allowed.sum(axis=0) > 0, state.scores)
    design = _design(features, matrix, np)
    slopes = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ state.scores)
    loadings = _first_loadings((state.scores - design @ slopes) * shares)
    usable = np.column_stack(
        [
            np.ones(len(signs), bool),
            allowed[:, features[:, 0].astype(int)],
            *[shares] * len(loadings),
        ]
    )
    slopes *= usable.T[: len(slopes)]
    noise = np.maximum(
        (state.scores - design @ slopes).var(axis=0) - (loadings**2).sum(axis=0), 0.1
    )
    model = replace(model, features=features, slopes=slopes, loadings=loadings, noise=noise)
    return _improve(model, state, design, usable, weights, _FIT_STEPS)


def _improve(
    model: Censoring,
    state: _State,
    design: np.ndarray,
    usable: np.ndarray,
    weights: np.ndarray,
    n_steps: int,
) -> Censoring:
    """Steps of EM. `usable` is (q, 1 + c + k) bool: the terms of each column's regression."""
    (n, c), q, k = design.shape, len(usable), len(model.loadings)
    patterns, pattern_of = np.unique(usable, axis=0, return_inverse=True)
    ridge = np.diag([1e-3] + [1.0] * (c + k - 1))
    n_seen = n - np.bincount(state.columns, minlength=q)
    for _ in range(n_steps):
        known, (to_factors, spread) = design @ model.slopes, model._posterior()
        state.update(model, known, 1)
        hidden = np.bincount(state.columns, state.variances * weights[state.rows], q)
        terms = np.column_stack([design, (state.scores - known) @ to_factors])
        weighted = terms.T * weights
        squares, products = weighted @ terms + ridge, weighted @ state.scores
        products[c:] += to_factors.T * hidden
        squares[c:, c:] += n * spread + (to_factors.T * hidden) @ to_factors
        found = np.zeros_like(products)
        for number, used in enumerate(patterns):
            block = np.ix_(used, pattern_of.ravel() == number)
            found[block] = np.linalg.solve(squares[np.ix_(used, used)], products[block])
        left = weights @ state.scores**2 + hidden - (found * products).sum(axis=0)
        freedom = max(n - (c + k), n / 2)
        noise = _shrunk(np.maximum(left / freedom, 1e-4), model.scales, n_seen, n)
        model = replace(model, slopes=found[:c], loadings=found[c:], noise=noise)
    return model


def _shrunk(variances: np.ndarray, scales: np.ndarray, n_seen: np.ndarray, n: int) -> np.ndarray:
    """Draw variances towards the usual one, as far as well-measured columns are alike."""
    sure = n_seen >= max(n / 2, 5)
    if sure.sum() < _MANY_COLUMNS:
        return variances
    logs = np.log(variances[sure]) + 2 * np.log(scales[sure])
    n_prior = min(2 / max(logs.var() - np.mean(2 / n_seen[sure]), 1e-9), n / 2)
    usual = np.exp(np.clip(logs.mean() - 2 * np.log(scales), -20, 20))
    return variances if n_prior < 1 else (n * variances + n_prior * usual) / (n + n_prior)


def _alone(
    values: np.ndarray, limits: np.ndarray, signs: np.ndarray, weights: np.ndarray
) -> Censoring:
    """Each column by itself, on the scale on which it is closer to normal."""
    gaps, q = np.isnan(values), len(signs)
    start = np.where(gaps, limits, values)
    positive = ~((start < 1e-30) | (start > 1e30)).any(axis=0)
    plain, fit = _one_scale(values, limits, signs, np.zeros(q), weights)
    if not positive.any():
        return plain
    gain = _one_scale(values, limits, signs, np.where(positive, 1.0, 0.0), weights)[1] - fit
    if positive.sum() >= _MANY_COLUMNS:  # A column needs good evidence to differ from the rest.
        gain += 5 * np.sign(gain[positive].sum())
    return _one_scale(values, limits, signs, (positive & (gain > 0)) * 1.0, weights)[0]


def _one_scale(
    values: np.ndarray, limits: np.ndarray, signs: np.ndarray, logs: np.ndarray, weights: np.ndarray
) -> tuple[Censoring, np.ndarray]:
    """The standard normal of each column, and its log-likelihood."""
    (n, q), gaps = values.shape, np.isnan(values)
    start = np.where(gaps, limits, values)
    start = np.ma.masked_invalid(
        signs * np.where(logs > 0, np.log(np.maximum(start, 1e-300)), start)
    )
    centres, scales = start.mean(axis=0).filled(0), start.std(axis=0).filled(0)
    scales = np.where(scales > 1e-12 * abs(centres), scales, np.maximum(abs(centres), 1) / 10)
    nothing = np.empty((0, 4)), np.zeros((1, q)), np.empty((0, q)), np.ones(q)
    model = Censoring(signs, logs, centres, scales, *nothing)
    state = _State(model._scores(values, np), model._scores(limits, np), np)
    fitted = _improve(model, state, np.ones((n, 1)), np.ones((q, 1), bool), weights, _ALONE_STEPS)
    model = replace(
        model, centres=centres + fitted.slopes[0] * scales, scales=scales * np.sqrt(fitted.noise)
    )
    stretch = np.log(model.scales) + np.where(logs > 0, signs * start.filled(0), 0)
    seen = -(model._scores(values, np) ** 2) / 2 - stretch
    return model, np.nansum(np.where(gaps, log_ndtr(model._scores(limits, np)), seen), axis=0)


def _choose_features(
    matrix: np.ndarray, n_levels: np.ndarray, informs: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """The numbers and the common levels that are most related to the censored columns."""
    found = []
    for j in np.flatnonzero(informs):
        seen = matrix[~np.isnan(matrix[:, j]), j]
        for level in range(1, min(n_levels[j], _MOST_LEVELS)) if n_levels[j] else [-1]:
            numbers = seen if level < 0 else seen == level
            if len(seen) and numbers.std() > 1e-12:
                found.append((j, level, numbers.mean(), numbers.std()))
    features = np.array(found, np.float64).reshape(-1, 4)
    strength = ((_design(features, matrix, np)[:, 1:].T @ scores) ** 2).sum(axis=1)
    most = min(_MOST_FEATURES, len(matrix) // _ROWS_A_FEATURE)
    return features[np.sort(np.argsort(-strength, kind="stable")[:most])]


def _first_loadings(residuals: np.ndarray) -> np.ndarray:
    """The principal axes that stand above noise, by Marchenko and Pastur's bound."""
    n, q, deviations = len(residuals), int(residuals.shape[1]), residuals.std(axis=0)
    used = int(np.count_nonzero(deviations > 0))
    scaled = residuals / np.where(deviations > 0, deviations, 1) / np.sqrt(n)
    _, sizes, axes = np.linalg.svd(scaled, full_matrices=False)
    k, left = 0, float(used)
    while k < min(_MOST_FACTORS, used // 2, n // _ROWS_A_FEATURE):
        level = left / ((used - k) * (n - k - 1))
        if sizes[k] ** 2 <= 1.05 * level * (np.sqrt(n - k) + np.sqrt(used - k)) ** 2:
            break
        k, left = k + 1, left - sizes[k] ** 2
    common = np.sqrt(np.maximum(sizes[:k] ** 2 - left / max(used - k, 1), 1e-3))
    return (common[:, None] * axes[:k] * deviations).reshape(k, q)
