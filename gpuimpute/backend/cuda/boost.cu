// Histogram gradient boosting: the twin of cpu/boost.py, which describes the method.
// A block grows all the trees of one output, so a round of any size is one launch. Its threads share
// the rows, and thread 0 keeps the tree. Histograms are integer sums, so their order cannot matter.
#include "trees.cuh"

constexpr i32 BOOST_COLUMNS = 16;
constexpr i32 CODE_SHIFT = 3;
constexpr i32 N_CODES = 32;
constexpr i32 COUNT_BITS = 20;
constexpr i32 BOOST_UNIT = 4194304;
constexpr i32 BOOST_LEAVES = 128;
constexpr i32 TREE_BYTES = 7688;  // The launcher asks for this much dynamic shared memory.
constexpr i32 HISTOGRAM = N_CODES * BOOST_COLUMNS;
constexpr i64 COUNT_MASK = (1 << COUNT_BITS) - 1;

struct Plan {
    const i32* rows;
    const i32* targets;
    i32* scores;
    const i64* starts;
    const i64* ends;
    const i32* lows;
    const i32* highs;
    const i32* columns;
    const u8* factors;
    const u8* shifts;
    const u32* seeds;
    const i32* halvings;
    double rate;
    double penalty;
    i32 n_trees;
    i32 max_leaves;
    i32 min_leaf;
};

// Each block has its own part of these arrays, with room for `n_rows` rows.
struct Scratch {
    u8* codes;
    u8* leaves;
    i64* histograms;
    i64 n_rows;
};

struct Split {
    double gain;
    i64 left_total;
    i32 place, cut;
};

// The tree that is growing, as `Leaves` in cpu/boost.py.
struct Tree {
    Split best[BOOST_LEAVES];
    i64 totals[BOOST_LEAVES];
    i32 ranks[BOOST_LEAVES];
    i32 links[BOOST_LEAVES];
    i32 steps[BOOST_LEAVES];
    i32 splits[4 * BOOST_LEAVES];
    i32 next;  // the leaf that is to be split, or -1 if none gains
};
static_assert(sizeof(Tree) == TREE_BYTES, "see boost.py");

// The examples of one output, and the block's copy of them.
struct Rows {
    const i32* targets;
    i32* scores;
    u8* codes;
    u8* leaves;
    i32 count, low, high, halvings;
};

__device__ inline bool in_bag(u32 tree_key, i32 n_halvings, i32 row) {
    u32 bits = 0xffffffffu;
    for (i32 halving = 0; halving < n_halvings; halving++)
        bits &= derive(derive(tree_key, halving), row / 32);
    return bits >> (row % 32) & 1;
}

// Shared memory adds 32 bits natively and 64 only in a loop, so a sum is two words and a carry.
__device__ inline void add_halves(u32* halves, i64 amount) {
    const u32 low = (u32)amount;
    const u32 before = atomicAdd(halves, low);
    atomicAdd(halves + HISTOGRAM, (u32)(amount >> 32) + (before > ~low));
}

// Move the right side of leaf `old` to `fresh`, and sum the histogram of leaf `summed`.
__device__ inline void sum_histogram(const Rows& rows, u32 tree_key, i32 old, i32 fresh, i32 summed,
                                     i32 place, i32 cut, u32* halves) {
    for (i32 row = threadIdx.x; row < rows.count; row += blockDim.x) {
        if (rows.leaves[row] != old) continue;
        const u8* codes = rows.codes + (i64)row * BOOST_COLUMNS;
        const i32 leaf = codes[place] > cut ? fresh : old;
        rows.leaves[row] = leaf;
        if (leaf != summed || !in_bag(tree_key, rows.halvings, row)) continue;
        const i32 score = rows.scores[row];
        const i32 held = score < rows.low ? rows.low : score > rows.high ? rows.high : score;
        const i64 amount = (i64)(rows.targets[row] - held) * (1 << COUNT_BITS) + 1;
        // Neighbouring threads begin at different columns, so they seldom add to one entry at once.
        for (i32 turn = 0; turn < BOOST_COLUMNS; turn++) {
            const i32 own = (threadIdx.x + turn) % BOOST_COLUMNS;
            add_halves(halves + (codes[own] >> CODE_SHIFT) * BOOST_COLUMNS + own, amount);
        }
    }
}

// The best split of one column. Its gain is still the score of its two sides.
__device__ inline Split scan_column(const Plan& plan, const i64* histogram, i32 place, i64 total) {
    const double whole_sum = total >> COUNT_BITS, whole_count = total & COUNT_MASK;
    Split best = {0.0, 0, place, 0};
    i64 left = 0;
    for (i32 code = 0; code < N_CODES - 1; code++) {
        left += histogram[code * BOOST_COLUMNS + place];
        const double count = left & COUNT_MASK, sum = left >> COUNT_BITS;
        if (count < plan.min_leaf || count > whole_count - plan.min_leaf) continue;
        const double other_sum = sum - whole_sum;
        const double size = count + plan.penalty;
        const double other_size = (whole_count + plan.penalty) - count;
        const double score =
            (sum * sum * other_size + other_sum * other_sum * size) / (size * other_size);
        if (score > best.gain) best = {score, left, place, code};
    }
    return best;
}

// Keep the best of a leaf's columns as its split.
__device__ inline void keep_best(const Plan& plan, const Split* columns, i32 leaf, Tree& tree) {
    i32 best = 0;
    for (i32 place = 1; place < BOOST_COLUMNS; place++)
        if (columns[place].gain > columns[best].gain) best = place;
    const double sum = tree.totals[leaf] >> COUNT_BITS, count = tree.totals[leaf] & COUNT_MASK;
    tree.best[leaf] = columns[best];
    tree.best[leaf].gain -= sum * sum / (count + plan.penalty);
}

// Choose the leaf that gains most, and enter its split into the tree as leaf `fresh`.
__device__ inline void split_next(const Plan& plan, i64 output, i32 fresh, Tree& tree,
                                  double* gains) {
    i32 old = 0;
    for (i32 leaf = 1; leaf < fresh; leaf++)
        if (tree.best[leaf].gain > tree.best[old].gain) old = leaf;
    const Split split = tree.best[old];
    tree.next = split.gain > 0.0 ? old : -1;
    if (tree.next < 0) return;
    const i64 at = output * BOOST_COLUMNS + split.place;
    gains[at] += split.gain;
    tree.totals[fresh] = tree.totals[old] - split.left_total;
    tree.totals[old] = split.left_total;
    tree.splits[tree.links[old]] = fresh;
    i32* node = tree.splits + 4 * fresh;
    node[0] = plan.columns[at];
    node[1] = (((split.cut + 1) << CODE_SHIFT) - 1) | plan.factors[at] << 8 | plan.shifts[at] << 16;
    node[2] = ~old;
    node[3] = ~fresh;
    tree.links[old] = 4 * fresh + 2;
    tree.links[fresh] = 4 * fresh + 3;
    for (i32 leaf = 0; leaf < fresh; leaf++)
        if (tree.ranks[leaf] > tree.ranks[old]) tree.ranks[leaf]++;
    tree.ranks[fresh] = tree.ranks[old] + 1;
}

// Set the leaves' steps, and write the tree with its leaves numbered from the left.
__device__ inline void write_tree(const Plan& plan, i32 n_leaves, Tree& tree, i32* nodes,
                                  float* values) {
    for (i32 leaf = threadIdx.x; leaf < plan.max_leaves; leaf += blockDim.x) {
        const bool used = leaf < n_leaves;
        const i32 slot = used ? tree.ranks[leaf] : leaf;
        const i64 total = used ? tree.totals[leaf] : 0;
        const double size = (double)(total & COUNT_MASK) + plan.penalty;
        const i32 step = (i32)(plan.rate * (double)(total >> COUNT_BITS) / size);
        tree.steps[leaf] = step;
        values[slot] = (float)((double)step / BOOST_UNIT);
        nodes[4 * slot] = used ? tree.splits[4 * leaf] : 0;
        nodes[4 * slot + 1] = used ? tree.splits[4 * leaf + 1] : ALWAYS_LEFT;
        for (i32 side = 2; side < 4; side++) {
            const i32 link = used ? tree.splits[4 * leaf + (leaf ? side : 2)] : ~0;
            nodes[4 * slot + side] = link >= 0 ? tree.ranks[link] : ~tree.ranks[~link];
        }
    }
}

// Grow one tree, and return its number of leaves. All threads of the block take part.
__device__ inline i32 grow_tree(const Plan& plan, i64 output, const Rows& rows, u32 tree_key,
                                i64* histograms, u32* halves, Split* columns, Tree& tree,
                                double* gains) {
    // The leaves of the last split, and its rule. At the root both are leaf 0, and no row moves.
    i32 old = 0, fresh = 0, summed = 0, place = 0, cut = N_BINS - 1;
    while (true) {
        for (i32 entry = threadIdx.x; entry < 2 * HISTOGRAM; entry += blockDim.x) halves[entry] = 0;
        __syncthreads();
        sum_histogram(rows, tree_key, old, fresh, summed, place, cut, halves);
        __syncthreads();
        if (fresh + 1 == plan.max_leaves) return fresh + 1;

        for (i32 entry = threadIdx.x; entry < HISTOGRAM; entry += blockDim.x) {
            const i64 smaller = (i64)((u64)halves[HISTOGRAM + entry] << 32 | halves[entry]);
            if (fresh)
                histograms[(old + fresh - summed) * HISTOGRAM + entry] =
                    histograms[old * HISTOGRAM + entry] - smaller;
            histograms[summed * HISTOGRAM + entry] = smaller;
        }
        __syncthreads();
        if (fresh == 0 && threadIdx.x == 0) {
            i64 total = 0;
            for (i32 code = 0; code < N_CODES; code++) total += histograms[code * BOOST_COLUMNS];
            tree.totals[0] = total;
        }
        __syncthreads();
        if (threadIdx.x < 2 * BOOST_COLUMNS) {
            const i32 leaf = threadIdx.x < BOOST_COLUMNS ? old : fresh;
            columns[threadIdx.x] = scan_column(plan, histograms + leaf * HISTOGRAM,
                                               threadIdx.x % BOOST_COLUMNS, tree.totals[leaf]);
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            keep_best(plan, columns, old, tree);
            keep_best(plan, columns + BOOST_COLUMNS, fresh, tree);
            split_next(plan, output, fresh + 1, tree, gains);
        }
        __syncthreads();

        old = tree.next;
        fresh++;
        if (old < 0) return fresh;
        place = tree.best[old].place;
        cut = ((tree.best[old].cut + 1) << CODE_SHIFT) - 1;
        summed = (tree.totals[fresh] & COUNT_MASK) < (tree.totals[old] & COUNT_MASK) ? fresh : old;
        if (fresh + 1 == plan.max_leaves) summed = -1;  // the last split needs no histogram
    }
}

// `gains` starts at zero. A block has at least 2 * BOOST_COLUMNS threads.
extern "C" __global__ void __launch_bounds__(512)
    boost_outputs(const u8* __restrict__ bins, i64 n_features, Plan plan, i32 n_outputs,
                  Scratch scratch, i32* nodes, float* values, double* gains) {
    __shared__ u32 halves[2 * HISTOGRAM];
    __shared__ Split columns[2 * BOOST_COLUMNS];
    extern __shared__ double memory[];
    Tree& tree = *(Tree*)memory;
    i64* histograms = scratch.histograms + (i64)blockIdx.x * plan.max_leaves * HISTOGRAM;
    for (i64 output = blockIdx.x; output < n_outputs; output += gridDim.x) {
        const i64 start = plan.starts[output];
        const Rows rows = {plan.targets + start,
                           plan.scores + start,
                           scratch.codes + blockIdx.x * scratch.n_rows * BOOST_COLUMNS,
                           scratch.leaves + blockIdx.x * scratch.n_rows,
                           (i32)(plan.ends[output] - start),
                           plan.lows[output],
                           plan.highs[output],
                           plan.halvings[output]};
        for (i64 cell = threadIdx.x; cell < (i64)rows.count * BOOST_COLUMNS; cell += blockDim.x) {
            const i64 at = output * BOOST_COLUMNS + cell % BOOST_COLUMNS;
            const i64 row = plan.rows[start + cell / BOOST_COLUMNS];
            const i32 bin = plan.columns[at] < 0 ? 0 : bins[row * n_features + plan.columns[at]];
            rows.codes[cell] = bin * plan.factors[at] + plan.shifts[at];
        }
        for (i32 number = 0; number < plan.n_trees; number++) {
            for (i32 row = threadIdx.x; row < rows.count; row += blockDim.x) rows.leaves[row] = 0;
            if (threadIdx.x == 0) {
                tree.ranks[0] = tree.splits[0] = 0;
                tree.splits[1] = ALWAYS_LEFT;
                tree.splits[2] = ~0;
                tree.links[0] = 2;
            }
            const i32 n_leaves = grow_tree(plan, output, rows, derive(plan.seeds[output], number),
                                           histograms, halves, columns, tree, gains);
            const i64 first_slot = (output * plan.n_trees + number) * plan.max_leaves;
            write_tree(plan, n_leaves, tree, nodes + 4 * first_slot, values + first_slot);
            __syncthreads();
            for (i32 row = threadIdx.x; row < rows.count; row += blockDim.x)
                rows.scores[row] += tree.steps[rows.leaves[row]];
            __syncthreads();
        }
    }
}
