"""The boosting primitive grows the trees that a plain search finds, on both devices."""

import numpy as np
import pytest

from gpuimpute.backend import get_backend
from gpuimpute.backend.types import BOOST_COLUMNS, BOOST_UNIT, CODE_SHIFT, N_CODES, BoostingPlan
from gpuimpute.seeds import derive_seeds
from tests.backend.cuda.cases import assert_same, binned_table, noisy_target
from tests.backend.reference import leaf_of


def plan_for(bins, sizes, widths, halvings=1, **settings):
    """One output for each of `sizes`, with that many rows and some of the columns."""
    rng = np.random.default_rng(0)
    rows = np.concatenate([np.sort(rng.choice(len(bins), size, replace=False)) for size in sizes])
    ends, shape = np.cumsum(sizes), (len(sizes), BOOST_COLUMNS)
    used = np.arange(BOOST_COLUMNS) < np.array(widths)[:, None]
    columns = np.array([rng.permutation(bins.shape[1])[:BOOST_COLUMNS] for _ in sizes])
    return BoostingPlan(
        rows=rows.astype(np.int32),
        targets=(noisy_target(bins, 1000)[rows] * BOOST_UNIT // 1000).astype(np.int32),
        scores=rng.integers(BOOST_UNIT, size=len(rows)).astype(np.int32),
        starts=ends - sizes,
        ends=ends,
        lows=np.full(len(sizes), BOOST_UNIT // 10, np.int32),
        highs=np.full(len(sizes), BOOST_UNIT // 2, np.int32),
        columns=np.where(used, columns, -1).astype(np.int32),
        factors=(rng.choice([1, 3, 8, 77], shape) * used).astype(np.uint8),
        shifts=rng.integers(256, size=shape).astype(np.uint8),
        seeds=rng.integers(2**32, size=len(sizes)).astype(np.uint32),
        halvings=np.full(len(sizes), halvings, np.int32),
        **{"n_trees": 3, "max_leaves": 7, "min_leaf": 3, "rate": 0.5, "penalty": 2.0} | settings,
    )


def plain_bag(plan, output, tree, n_rows):
    in_bag, rows = np.ones(n_rows, bool), np.arange(n_rows)
    for halving in range(plan.halvings[output]):
        key = derive_seeds(derive_seeds(plan.seeds[[output]], tree), halving)
        in_bag &= derive_seeds(key, rows // 32) >> rows % 32 & 1 == 1
    return in_bag


def plain_tree(plan, codes, residuals, in_bag):
    """Try every split of every leaf. Return each row's step, and the gains of each column."""

    def score(rows):
        return residuals[rows & in_bag].sum() ** 2 / ((rows & in_bag).sum() + plan.penalty)

    leaves, gains = [np.ones(len(codes), bool)], np.zeros(BOOST_COLUMNS)
    while len(leaves) < plan.max_leaves:
        best_gain, best = 0, None
        for number, leaf in enumerate(leaves):
            for place, cut in np.ndindex(BOOST_COLUMNS, N_CODES):
                left, right = leaf & (codes[:, place] <= cut), leaf & (codes[:, place] > cut)
                if min((left & in_bag).sum(), (right & in_bag).sum()) >= plan.min_leaf:
                    gain = score(left) + score(right) - score(leaf)
                    if gain > best_gain * (1 + 1e-12):
                        best_gain, best = gain, (number, place, left, right)
        if best is None:
            break
        number, place, leaves[number], right = best
        leaves.append(right)
        gains[place] += best_gain
    steps = np.zeros(len(codes), np.int64)
    for leaf in leaves:
        total, count = residuals[leaf & in_bag].sum(), (leaf & in_bag).sum()
        steps[leaf] = int(plan.rate * total / (count + plan.penalty))
    return steps, gains


@pytest.mark.parametrize("halvings", [0, 2])
def test_trees_equal_a_search_over_all_splits(halvings):
    bins, _ = binned_table(300, 20)
    plan = plan_for(bins, [300, 128, 5, 0], [16, 5, 16, 3], halvings, n_trees=2, max_leaves=5)
    expected_scores = plan.scores.astype(np.int64)
    forest, gains = get_backend("cpu").boost(bins, plan)

    for output, own in enumerate(map(slice, plan.starts, plan.ends)):
        table, expected_gains = bins[plan.rows[own]], 0
        codes = table[:, plan.columns[output]] * plan.factors[output] + plan.shifts[output]
        for tree in range(plan.n_trees):
            held = expected_scores[own].clip(plan.lows[output], plan.highs[output])
            in_bag = plain_bag(plan, output, tree, len(table))
            residuals = (plan.targets[own] - held).astype(float)
            steps, tree_gains = plain_tree(plan, codes >> CODE_SHIFT, residuals, in_bag)
            expected_scores[own] += steps
            expected_gains += tree_gains

            number = output * plan.n_trees + tree
            slots = [forest.offsets[number] + leaf_of(forest, number, row) for row in table]
            np.testing.assert_array_equal(forest.values[slots] * BOOST_UNIT, steps)
        np.testing.assert_allclose(gains[output], expected_gains, rtol=1e-9)
    np.testing.assert_array_equal(plan.scores, expected_scores)
    assert gains[:2].any(axis=1).all()


@pytest.mark.parametrize(
    ("sizes", "settings", "budget"),
    [
        ([300, 64, 5, 0], {}, 2**30),
        ([200, 200, 90], {"max_leaves": 2, "halvings": 0}, 1),
        ([700], {"max_leaves": 128, "min_leaf": 1, "n_trees": 1, "penalty": 0.01}, 2**30),
        ([4500], {"max_leaves": 3, "n_trees": 2, "halvings": 3}, 2**30),
    ],
)
def test_cuda_equals_the_cpu(cuda, sizes, settings, budget):
    cpu, gpu = get_backend("cpu"), get_backend("cuda")
    gpu.budget = budget
    bins, _ = binned_table(max(sizes), 20)
    plan = plan_for(bins, sizes, [16, 5, 16, 3][: len(sizes)], **settings)
    moved = {name: gpu.to_device(getattr(plan, name).copy()) for name in plan._fields[:3]}
    found = gpu.boost(gpu.to_device(bins), plan._replace(**moved))
    assert_same(gpu, found, cpu.boost(bins, plan))
    assert_same(gpu, moved["scores"], plan.scores)
