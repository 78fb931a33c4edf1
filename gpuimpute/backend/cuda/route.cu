// Put values into bins, and send binned rows down trees. One thread follows one row.
#include "trees.cuh"

struct Trees {
    const i64* offsets;
    const i32* nodes;
    const u32* subsets;
    const u8* bins;
    i64 n_columns;
    i32 n_trees;
};

extern "C" __global__ void bin_values(const double* __restrict__ values,
                                      const double* __restrict__ edges,
                                      const u8* __restrict__ gap_bins, i64 n_cells, i32 n_columns,
                                      u8* __restrict__ bins) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const i64 column = cell % n_columns;
        const double value = values[cell];
        const double* cuts = edges + column * (N_BINS - 1);
        i32 below = 0;
        for (i32 step = N_BINS / 2; step > 0; step /= 2)
            if (cuts[below + step - 1] < value) below += step;
        bins[cell] = is_gap(value) ? gap_bins[column] : below;
    }
}

// The row's leaf, or -1 if there are bags and the tree drew the row.
__device__ inline i32 descend(const Trees& trees, const Bags& bags, i32 tree, i32 row) {
    if (bags.seeds &&
        weight_in_tree(bags, tree / trees.n_trees, stream_key(bags, tree, BAG_STREAM), row))
        return -1;
    const i64 offset = trees.offsets[tree];
    const u8* bins = trees.bins + row * trees.n_columns;
    i32 link = 0;
    do {
        const Node node = ((const Node*)trees.nodes)[offset + link];
        const u32* subset = trees.subsets + (offset + link) * SUBSET_WORDS;
        link = goes_left(node.rule, subset, bins[node.column]) ? node.left : node.right;
    } while (link >= 0);
    return ~link;
}

// Neighbouring threads take the same tree, so that its upper nodes stay in cache.
extern "C" __global__ void apply_trees(Trees trees, Bags bags, i64 n_rows, i64 n_cells,
                                       i32* __restrict__ leaves) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count())
        leaves[cell] = descend(trees, bags, cell / n_rows, cell % n_rows);
}

// `result` starts at zero. With no `entry_offsets`, `values` holds one mean for each leaf.
extern "C" __global__ void predict_queries(Trees trees, Bags bags, const float* __restrict__ values,
                                           const i32* __restrict__ labels,
                                           const i64* __restrict__ entry_offsets,
                                           const i32* __restrict__ rows,
                                           const i64* __restrict__ row_offsets, i32 n_forests,
                                           i64 n_queries, i64 width, double* __restrict__ result) {
    for (i64 query = thread_index(); query < n_queries; query += thread_count()) {
        const i32 first_tree = run_of(row_offsets, n_forests, query) * trees.n_trees;
        double* sums = result + query * width;
        double sum_of_means = 0.0;
        i32 n_answers = 0;
        for (i32 tree = first_tree; tree < first_tree + trees.n_trees; tree++) {
            const i32 leaf = descend(trees, bags, tree, rows[query]);
            if (leaf < 0) continue;
            const i64 slot = trees.offsets[tree] + leaf;
            if (entry_offsets) {
                const i64 first = entry_offsets[slot], end = entry_offsets[slot + 1];
                for (i64 entry = first; entry < end; entry++) sums[labels[entry]] += values[entry];
                n_answers += end > first;
            } else if (!is_gap(values[slot])) {
                sum_of_means += values[slot];
                n_answers++;
            }
        }
        if (!entry_offsets) sums[0] = sum_of_means;
        for (i64 label = 0; label < width; label++)
            sums[label] = n_answers ? sums[label] / n_answers : not_a_number();
    }
}
