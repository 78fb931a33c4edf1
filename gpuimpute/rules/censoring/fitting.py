"""Fit the model of censored columns by expectation-maximisation (EM), on a host sample of rows.

1. Each column is fitted alone, as it is and as its logarithm, and keeps the likelier scale.
2. The features that are most correlated with the columns are chosen.
3. The principal axes of what they leave unexplained start the factors.
4. EM improves the slopes, the loadings and the noise together.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from gpuimpute.models.correlation import correlation_strengths, strongest
from gpuimpute.models.ridge import fit_ridge, one_thread, solve_ridge
from gpuimpute.rules.censoring.model import MOST_FACTORS, Censoring, Expectation, design_matrix

# More features or levels could explain a little more, but they are fitted on few observed values.
_MOST_FEATURES, _MOST_LEVELS = 32, 8
_ROWS_A_TERM = 8  # A small sample gets one feature, and one factor, for this many rows at most.
# EM is slow when most of a column is censored. More steps help only there, and cost time.
_STEPS_ALONE, _STEPS_TOGETHER = 40, 60
_STEPS_A_PASS = 16  # A chain of draws has five passes or more, and each goes on from the last.
# So many columns are taken for readings of one kind, as in proteomics. They then share a scale and
# a prior on their noise, which steadies the columns that have few observed values.
_MANY_COLUMNS = 20
_OWN_SCALE_EVIDENCE = 5.0  # The log-likelihood by which such a column must prefer another scale.


@dataclass(frozen=True)
class CensoredSample:
    """The rows to fit on. `values` and `limits` are as `model.py` describes them."""

    values: np.ndarray  # (n, q)
    limits: np.ndarray  # (n, q)
    signs: np.ndarray  # (q,), as in `Censoring`
    weights: np.ndarray  # (n,), with a mean of 1
    matrix: np.ndarray  # (n, p): the encoded rows, from which features are taken
    n_levels: np.ndarray  # (p,)
    allowed: np.ndarray  # (q, p) bool: the columns of `matrix` that may inform each column
    shares_factors: np.ndarray  # (q,) bool: the others may inform this column, and it them


def fit_censoring(sample: CensoredSample) -> Censoring:
    """Return the fitted model."""
    with one_thread():
        model = _fit_alone(sample)
        state = model.expect(sample.values, sample.limits, sample.matrix, np)
        features = _choose_features(sample, state.scores)
        design = design_matrix(features, sample.matrix, np)
        slopes = fit_ridge(design, state.scores, 1.0, usable=_usable_terms(sample, features, 0))
        residuals = state.scores - design @ slopes
        loadings = _principal_axes(residuals * sample.shares_factors)
        noise = np.maximum(residuals.var(axis=0) - (loadings**2).sum(axis=0), 0.1)
        model = replace(model, features=features, slopes=slopes, loadings=loadings, noise=noise)
        usable = _usable_terms(sample, features, len(loadings))
        return _run_em(model, state, design, usable, sample.weights, _STEPS_TOGETHER)


def update_censoring(model: Censoring, sample: CensoredSample) -> Censoring:
    """Move a fitted model towards a changed sample. It keeps its scales and its features."""
    with one_thread():
        state = model.expect(sample.values, sample.limits, sample.matrix, np)
        design = design_matrix(model.features, sample.matrix, np)
        usable = _usable_terms(sample, model.features, len(model.loadings))
        return _run_em(model, state, design, usable, sample.weights, _STEPS_A_PASS)


def _usable_terms(sample: CensoredSample, features: np.ndarray, n_factors: int) -> np.ndarray:
    """(1 + c + k, q) bool: the intercept, features and factors of each column's regression."""
    intercept, allowed = np.ones(len(sample.signs), bool), sample.allowed.T
    factors = [sample.shares_factors] * n_factors
    return np.vstack([intercept, allowed[features[:, 0].astype(int)], *factors])


def _run_em(
    model: Censoring,
    state: Expectation,
    design: np.ndarray,
    usable: np.ndarray,
    weights: np.ndarray,
    n_steps: int,
) -> Censoring:
    """Return `model` after `n_steps` of EM, which also update the gaps of `state` in place.

    `usable` is what `_usable_terms` returns.
    """
    (n, n_slopes), (n_terms, q) = design.shape, usable.shape
    penalty = np.array([1e-3] + [1.0] * (n_terms - 1))  # The intercept is all but free.
    n_observed = n - np.bincount(state.columns, minlength=q)
    for _ in range(n_steps):
        # The E step finds the means of the gaps and the factors, and the variance about them.
        regression = design @ model.slopes
        state.update(model, regression, 1)
        to_factors, factor_covariance = model.factor_posterior()
        gap_variance = np.bincount(state.columns, state.variances * weights[state.rows], q)
        terms = np.column_stack([design, (state.scores - regression) @ to_factors])
        weighted = terms.T * weights
        xtx, xty = weighted @ terms, weighted @ state.scores
        # Those products treat the means as known, so the variances about the means are added. A
        # gap's variance reaches the factors, which are estimated from it.
        through_gaps = to_factors.T * gap_variance
        xty[n_slopes:] += through_gaps
        xtx[n_slopes:, n_slopes:] += n * factor_covariance + through_gaps @ to_factors

        # The M step regresses each column on its features and factors.
        coefficients = solve_ridge(xtx, xty, penalty, usable=None if usable.all() else usable)
        unexplained = weights @ state.scores**2 + gap_variance - (coefficients * xty).sum(axis=0)
        # Each term costs a degree of freedom, but a small sample keeps at least half of them.
        noise = np.maximum(unexplained / max(n - n_terms, n / 2), 1e-4)
        noise = _shrink_variances(noise, model.scales, n_observed, n)
        slopes, loadings = coefficients[:n_slopes], coefficients[n_slopes:]
        model = replace(model, slopes=slopes, loadings=loadings, noise=noise)
    return model


def _shrink_variances(
    variances: np.ndarray, scales: np.ndarray, n_observed: np.ndarray, n: int
) -> np.ndarray:
    """Pull the variances of many columns towards their usual one, by empirical Bayes.

    The pull is as strong as the well-measured columns are alike.
    """
    well_measured = n_observed >= max(n / 2, 5)
    if well_measured.sum() < _MANY_COLUMNS:
        return variances
    log_variances = np.log(variances[well_measured]) + 2 * np.log(scales[well_measured])
    # Sampling alone gives the logarithm of a variance a variance of 2 / n.
    true_spread = log_variances.var() - np.mean(2 / n_observed[well_measured])
    n_prior = min(2 / max(true_spread, 1e-9), n / 2)
    if n_prior < 1:
        return variances
    usual = np.exp(np.clip(log_variances.mean() - 2 * np.log(scales), -20, 20))
    return (n * variances + n_prior * usual) / (n + n_prior)


def _fit_alone(sample: CensoredSample) -> Censoring:
    """Fit each column by itself, on the scale on which it is closer to normal."""
    ends = np.where(np.isnan(sample.values), sample.limits, sample.values)
    positive = np.count_nonzero((ends < 1e-30) | (ends > 1e30), axis=0) == 0
    plain, plain_likelihood = _fit_normals(sample, np.zeros(len(positive)))
    if not positive.any():
        return plain
    gain = _fit_normals(sample, positive * 1.0)[1] - plain_likelihood
    if positive.sum() >= _MANY_COLUMNS:
        gain += _OWN_SCALE_EVIDENCE * np.sign(gain[positive].sum())
    return _fit_normals(sample, (positive & (gain > 0)) * 1.0)[0]


def _fit_normals(sample: CensoredSample, logs: np.ndarray) -> tuple[Censoring, np.ndarray]:
    """Fit a censored normal to each column, or to its logarithm where (q,) `logs` is 1.

    Each column's log-likelihood is returned too, by which `_fit_alone` chooses its scale.
    """
    from scipy.special import log_ndtr  # Only a job with a censored column pays for the import.

    values, limits, signs = sample.values, sample.limits, sample.signs
    (n, q), gaps = values.shape, np.isnan(values)
    # The start takes each gap to be at its limit.
    start = np.where(gaps, limits, values)
    start = np.where(logs > 0, np.log(np.maximum(start, 1e-300)), start)
    start = np.ma.masked_invalid(signs * start)
    centres, scales = start.mean(axis=0).filled(0), start.std(axis=0).filled(0)
    is_constant = scales <= 1e-12 * abs(centres)
    scales = np.where(is_constant, np.maximum(abs(centres), 1) / 10, scales)
    model = Censoring(
        signs,
        logs,
        centres,
        scales,
        features=np.empty((0, 4)),
        slopes=np.zeros((1, q)),
        loadings=np.empty((0, q)),
        noise=np.ones(q),
    )
    state = Expectation(model.standardise(values, np), model.standardise(limits, np), np)
    intercept, usable = np.ones((n, 1)), np.ones((1, q), bool)
    fitted = _run_em(model, state, intercept, usable, sample.weights, _STEPS_ALONE)
    model = replace(
        model, centres=centres + fitted.slopes[0] * scales, scales=scales * np.sqrt(fitted.noise)
    )
    # The Jacobian makes the likelihoods of the two scales comparable.
    log_jacobian = np.log(model.scales) + np.where(logs > 0, signs * start.filled(0), 0)
    of_values = -(model.standardise(values, np) ** 2) / 2 - log_jacobian
    of_gaps = log_ndtr(model.standardise(limits, np))
    return model, np.nansum(np.where(gaps, of_gaps, of_values), axis=0)


def _choose_features(sample: CensoredSample, scores: np.ndarray) -> np.ndarray:
    """Return the numbers and the common levels that are most correlated with the `scores`."""
    varying = []
    for j in np.flatnonzero(sample.allowed.any(axis=0)):
        observed = sample.matrix[~np.isnan(sample.matrix[:, j]), j]
        # The commonest level, whose code is 0, is the reference for the others.
        levels = range(1, min(sample.n_levels[j], _MOST_LEVELS)) if sample.n_levels[j] else [-1]
        for level in levels:
            numbers = observed if level < 0 else observed == level
            if len(observed) and numbers.std() > 1e-12:
                varying.append((j, level, numbers.mean(), numbers.std()))
    features = np.array(varying, np.float64).reshape(-1, 4)
    candidates = design_matrix(features, sample.matrix, np)[:, 1:]
    strengths = (correlation_strengths(scores, candidates) ** 2).sum(axis=0)
    most = min(_MOST_FEATURES, len(scores) // _ROWS_A_TERM)
    return features[np.sort(strongest(strengths, most))]


def _principal_axes(residuals: np.ndarray) -> np.ndarray:
    """Return, as (k, q) loadings, the principal axes that stand above noise.

    An axis is kept while its eigenvalue is past Marchenko and Pastur's bound for pure noise.
    """
    (n, q), deviations = residuals.shape, residuals.std(axis=0)
    n_varying = int(np.count_nonzero(deviations > 0))
    scaled = residuals / np.where(deviations > 0, deviations, 1) / np.sqrt(n)
    _, singular_values, axes = np.linalg.svd(scaled, full_matrices=False)
    eigenvalues = singular_values**2
    k, unexplained = 0, float(n_varying)
    while k < min(MOST_FACTORS, n_varying // 2, n // _ROWS_A_TERM):
        noise = unexplained / ((n_varying - k) * (n - k - 1))
        bound = noise * (np.sqrt(n - k) + np.sqrt(n_varying - k)) ** 2
        if eigenvalues[k] <= 1.05 * bound:
            break
        unexplained -= eigenvalues[k]
        k += 1
    above_noise = np.maximum(eigenvalues[:k] - unexplained / max(n_varying - k, 1), 1e-3)
    return (np.sqrt(above_noise)[:, None] * axes[:k] * deviations).reshape(k, q)
