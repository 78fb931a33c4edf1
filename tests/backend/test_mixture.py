import numpy as np
import pytest
from scipy.special import softmax

from gpuimpute.backend import get_backend
from gpuimpute.backend.cpu.moments import sum_moments
from gpuimpute.backend.types import MIXTURE_FREEDOM, MIXTURE_TEMPER, NO_COMPONENT
from gpuimpute.models.mixture import fit_mixture

CPU = get_backend("cpu", 1)


def fit(scores, backend=CPU):
    return fit_mixture(backend, scores, np.zeros(scores.shape[1], bool), np.random.default_rng(0))


def curve(n):
    rng = np.random.default_rng(0)
    angle = rng.uniform(-3, 3, n)
    points = np.column_stack([angle / 2, np.sin(2 * angle), np.cos(angle), np.abs(angle) - 1.5])
    return np.where(rng.random((n, 4)) < 0.25, np.nan, points + 0.1 * rng.normal(size=(n, 4)))


def test_expectations_equal_textbook_conditioning():
    scores = curve(600)
    mixture = fit(scores)
    means, precisions, log_weights = (
        np.concatenate(np.moveaxis(part, -1, 1))
        for part in (mixture.means, mixture.precisions, mixture.log_weights)
    )
    used = np.flatnonzero(log_weights > NO_COMPONENT)
    assert len(used) > 16
    for row, found in zip(scores[:25], CPU.expect(mixture, scores[:25]), strict=True):
        for j in range(4):
            given = np.flatnonzero(~np.isnan(row) & (np.arange(4) != j))
            answers, evidence = [], []
            for k in used:
                covariance = np.linalg.inv(precisions[k])
                block, deviation = covariance[np.ix_(given, given)], (row - means[k])[given]
                solved = np.linalg.solve(block, deviation)
                answers.append(means[k, j] + covariance[j, given] @ solved)
                tail = (MIXTURE_FREEDOM + len(given)) * np.log1p(
                    deviation @ solved / MIXTURE_FREEDOM
                )
                share = log_weights[k] + np.linalg.slogdet(covariance)[1]
                evidence.append((share - np.linalg.slogdet(block)[1] - tail) / 2)
            # The kernel's log and exp are short series.
            assert abs(found[j] - softmax(MIXTURE_TEMPER * np.array(evidence)) @ answers) < 0.01


def test_one_gaussian_is_recovered_through_gaps():
    rng = np.random.default_rng(0)
    covariance = 0.8 ** np.abs(np.subtract.outer(np.arange(6), np.arange(6)))
    scores = rng.multivariate_normal(np.zeros(6), covariance, 6000)
    mixture = fit(np.where(rng.random(scores.shape) < 0.3, np.nan, scores))
    assert (mixture.log_weights > NO_COMPONENT).sum() == 1
    np.testing.assert_allclose(np.linalg.inv(mixture.precisions[0, ..., 0]), covariance, atol=0.06)


def test_threads_change_nothing():
    scores = curve(5000)
    np.testing.assert_array_equal(
        fit(scores).precisions, fit(scores, get_backend("cpu", 3)).precisions
    )


@pytest.mark.parametrize("n_rows", [40, 600])  # one component, and two blocks of them
def test_moments_equal_a_textbook_e_step(n_rows):
    scores = curve(n_rows)
    mixture = fit(scores)
    means, precisions, log_weights = (
        np.concatenate(np.moveaxis(part, -1, 1))[mixture.log_weights.ravel() > NO_COMPONENT]
        for part in (mixture.means, mixture.precisions, mixture.log_weights)
    )
    expected = np.zeros((len(means), 5, 5))
    for row in scores[:40]:
        given, moments, evidence = ~np.isnan(row), np.zeros_like(expected), []
        for k, covariance in enumerate(np.linalg.inv(precisions)):
            block, deviation = covariance[np.ix_(given, given)], (row - means[k])[given]
            slopes = np.linalg.solve(block, covariance[given])
            point = np.append(1, deviation @ slopes)
            moments[k] = np.outer(point, point)
            moments[k, 1:, 1:] += covariance - covariance[:, given] @ slopes
            distance = deviation @ np.linalg.solve(block, deviation)
            tail = (MIXTURE_FREEDOM + given.sum()) * np.log1p(distance / MIXTURE_FREEDOM)
            share = log_weights[k] + np.linalg.slogdet(covariance)[1]
            evidence.append((share - np.linalg.slogdet(block)[1] - tail) / 2)
        expected += softmax(evidence)[:, None, None] * moments
    # Series stand for log and exp, and shares of a row under 0.003 are dropped.
    tolerance = 1e-9 if len(means) == 1 else 0.05
    found = sum_moments(CPU.threads, mixture, scores[:40])
    np.testing.assert_allclose(found, expected, atol=tolerance)
