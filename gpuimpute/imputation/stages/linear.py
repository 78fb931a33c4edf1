"""The helper: a mixture of linear models that predicts each cell from the rest of its row.

Trees are poor at sums and slopes, and need every predictor filled. The helper is good at both,
and uses only observed cells. Its estimates start the fill, and the trees refine them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from threadpoolctl import ThreadpoolController

from gpuimpute.backend.cpu import CpuBackend
from gpuimpute.backend.types import MIXTURE_COLUMNS, Array, Mixture
from gpuimpute.imputation.stages.base import HELPER, Work, move, sample_to_host
from gpuimpute.models.mixture import fit_mixture
from gpuimpute.seeds import spawn_seeds

_SAMPLE_ROWS, _SAMPLE_CELLS = 2**13, 2**22
_FARTHEST = 1e3  # standard deviations; keeps a wild value in new rows from overflowing
_LEVEL_ROWS = 30  # a rarer level gets no score, which would only repeat its own rows' values
_BLAS = ThreadpoolController()


@dataclass(frozen=True)
class Group:
    """Up to MIXTURE_COLUMNS related columns, and their mixture."""

    columns: Array  # (d,) int64
    mixture: Mixture


@dataclass(frozen=True)
class Helper:
    """Numbers are standardised, and each level of a category stands for a score."""

    centres: Array  # (p,) float64; 0 for a category
    scales: Array  # (p,) float64; 1 for a category
    level_scores: Array  # (all levels,) float64, column after column
    groups: tuple[Group, ...]

    def run(self, work: Work) -> None:
        backend, xp = work.backend, work.backend.xp
        with backend.stage("helper"):
            scores = self.standardise(work)
            expected = xp.zeros(scores.shape)
            for group in self.groups:
                own = xp.ascontiguousarray(scores[:, group.columns])
                expected[:, group.columns] = backend.expect(group.mixture, own)
            expected = expected * self.scales + self.centres
            numeric = backend.to_device(work.layout.n_levels == 0)
            # Unlike other estimates these hold in observed cells too, and score the categories.
            work.estimates["helper"] = xp.where(numeric, work.clip(expected), expected)
            work.estimates["mean"] = xp.where(numeric & work.gaps, self.centres, work.current)
            work.current = xp.where(numeric & work.gaps, work.estimates["helper"], work.current)

    def standardise(self, work: Work) -> Array:
        backend, xp, n_levels = work.backend, work.backend.xp, work.layout.n_levels
        scores = xp.clip((work.values - self.centres) / self.scales, -_FARTHEST, _FARTHEST)
        if n_levels.any():
            columns = backend.to_device(np.flatnonzero(n_levels))
            firsts = backend.to_device((np.cumsum(n_levels) - n_levels)[n_levels > 0])
            codes = xp.where(work.gaps[:, columns], 0.0, work.values[:, columns]).astype(np.int64)
            scores[:, columns] = self.level_scores[codes + firsts]
        return xp.where(work.gaps, np.nan, scores)


def _standardised(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    counts = np.maximum((~np.isnan(sample)).sum(axis=0), 1)
    centres = np.nansum(sample, axis=0) / counts
    scales = np.sqrt(np.nansum((sample - centres) ** 2, axis=0) / counts)
    scales[scales < 1e-14] = 1.0
    return (sample - centres) / scales, centres, scales


def _related_groups(scores: np.ndarray, columns: np.ndarray) -> list[np.ndarray]:
    """Split `columns` into groups, each a first column and those most correlated with it."""
    groups, points = [], np.nan_to_num(scores)
    for left in range(-(-len(columns) // MIXTURE_COLUMNS), 0, -1):
        order = np.argsort(-np.abs(points[:, columns[0]] @ points)[columns], kind="stable")
        size = -(-len(columns) // left)
        groups.append(np.sort(columns[order[:size]]))
        columns = np.sort(columns[order[size:]])
    return groups


def _score_levels(codes: np.ndarray, n_levels: int, others: np.ndarray) -> np.ndarray:
    """Place the levels on the one scale that the other columns predict best."""
    observed = ~np.isnan(codes)
    codes, others = codes[observed].astype(np.int64), np.nan_to_num(others[observed])
    counts = np.bincount(codes, minlength=n_levels)
    common = np.flatnonzero(counts >= max(1, min(_LEVEL_ROWS, len(codes) / 20)))
    scores = np.zeros(n_levels)
    if len(common) < 3 or not others.size:
        scores[0] = 1.0
    else:
        variances, axes = np.linalg.eigh(others.T @ others / len(others))
        sums = np.column_stack([np.bincount(codes, column, n_levels) for column in others.T])
        means = sums[common] / (counts[common, None] + 5) @ axes / np.sqrt(variances + 0.05)
        weighted = means * np.sqrt(counts[common, None])
        scores[common] = means @ np.linalg.eigh(weighted.T @ weighted)[1][:, -1]
    _, centre, scale = _standardised(scores[codes, None])
    return (scores - centre) / scale


def fit_helper(work: Work, informing: np.ndarray, seed: int) -> Helper:
    """Fit the helper on the columns in (p,) bool `informing`. Others are expected at their mean."""
    backend, n_levels = work.backend, work.layout.n_levels
    host = CpuBackend(backend.n_jobs)
    rng = np.random.default_rng(spawn_seeds(seed, 1, HELPER))
    most = min(_SAMPLE_ROWS, max(1000, _SAMPLE_CELLS // len(n_levels)))
    # One thread, because a sum that BLAS splits among threads depends on their number.
    with backend.stage("helper"), _BLAS.limit(limits=1, user_api="blas"):
        sample = sample_to_host(backend, work.values, most, rng)
        is_category = n_levels > 0
        # Until it has scores, a category counts as its mode against the rest.
        scores, centres, scales = _standardised(
            np.where(is_category, np.minimum(sample, 1), sample)
        )
        centres[is_category], scales[is_category] = 0.0, 1.0
        level_scores, groups = [np.zeros(count) for count in n_levels], []
        for columns in _related_groups(scores, np.flatnonzero(informing)):
            for column in columns[is_category[columns]]:
                others = scores[:, columns[columns != column]]
                level_scores[column] = _score_levels(sample[:, column], n_levels[column], others)
                observed = ~np.isnan(sample[:, column])
                scores[observed, column] = level_scores[column][
                    sample[observed, column].astype(int)
                ]
            own = np.ascontiguousarray(scores[:, columns])
            groups.append(Group(columns, fit_mixture(host, own, is_category[columns], rng)))
        stage = Helper(centres, scales, np.concatenate(level_scores), tuple(groups))
        stage = move(stage, backend.to_device)
    stage.run(work)
    return stage


def choose_predictors(work: Work, helper: Helper, informing: np.ndarray, most: int) -> np.ndarray:
    """Return (p, q) other columns for each column to split on, padded with -1.

    Past `most`, the most correlated are kept, so a tree costs the same however wide the table.
    """
    candidates, n_columns = np.flatnonzero(informing), len(informing)
    chosen = np.tile(candidates, (n_columns, 1)) if len(candidates) <= most + 1 else None
    if chosen is None:
        rng = np.random.default_rng(0)
        n_rows = max(1000, _SAMPLE_CELLS // n_columns)
        points = np.nan_to_num(sample_to_host(work.backend, helper.standardise(work), n_rows, rng))
        others, parts = points[:, candidates], []
        with _BLAS.limit(limits=1, user_api="blas"):
            for first in range(0, n_columns, 256):
                strength = np.abs(points[:, first : first + 256].T @ others)
                parts.append(candidates[np.argpartition(-strength, most, axis=1)[:, : most + 1]])
        chosen = np.concatenate(parts)
    chosen = np.where(chosen == np.arange(n_columns)[:, None], -1, chosen)
    return -np.sort(-chosen, axis=1)[:, :most]
