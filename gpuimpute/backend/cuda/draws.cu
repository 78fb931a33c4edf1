// The loops of multiple imputation: the twins of cpu/draws.py. One thread makes one result.
#include "trees.cuh"

constexpr i32 TERM_UNIT = 1024;
constexpr i32 TERM_LIMIT = 8192;

struct Terms {
    const i32* columns;
    const i32* levels;
    const double* centres;
    const double* factors;
    const i32* products;
    i32 n_simple;
    i32 count;
};

struct MemberTrees {
    const i64* offsets;
    const i32* nodes;
    const u32* subsets;
    const i32* labels;
    const i64* entry_offsets;
    i32 n_trees;
};

extern "C" __global__ void hash_positions(const u32* __restrict__ keys,
                                          const i64* __restrict__ positions, i64 n_positions,
                                          i64 n_cells, double* __restrict__ result) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const u32 key = keys[cell / n_positions];
        const u64 position = positions[cell % n_positions];
        const u32 word = derive(derive(derive(key, (u32)position), (u32)(position >> 32)), key);
        result[cell] = (word + 0.5) / 4294967296.0;
    }
}

__device__ inline double to_grid(double value) {
    return rint(value < -TERM_LIMIT ? -TERM_LIMIT : value > TERM_LIMIT ? TERM_LIMIT : value);
}

__device__ inline double simple_term(const Terms& terms, const double* cells, i32 term) {
    const double value = cells[terms.columns[term]];
    if (is_gap(value)) return 0.0;
    const double raw = terms.levels[term] < 0 ? value : value == terms.levels[term];
    return to_grid((raw - terms.centres[term]) * terms.factors[term]);
}

// `row_stride` is 0 when all tables share one list of rows.
extern "C" __global__ void evaluate_terms(Terms terms, const double* __restrict__ tables,
                                          i64 n_tables, i64 n_columns,
                                          const i64* __restrict__ rows, i64 row_stride, i64 n_rows,
                                          i64 n_cells, double* __restrict__ result) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const i32 term = cell % terms.count;
        const i64 i = cell / terms.count % n_rows, table = cell / terms.count / n_rows;
        const double* cells = tables + (rows[table * row_stride + i] * n_tables + table) * n_columns;
        if (term < terms.n_simple) {
            result[cell] = simple_term(terms, cells, term);
            continue;
        }
        double product = TERM_UNIT;
        for (i32 place = 0; place < 3; place++) {
            const i32 factor = terms.products[3 * (term - terms.n_simple) + place];
            if (factor >= 0) product *= simple_term(terms, cells, factor) * (1.0 / TERM_UNIT);
        }
        result[cell] = to_grid(product);
    }
}

extern "C" __global__ void pick_members(MemberTrees trees, const u8* __restrict__ bins,
                                        i64 n_columns, const double* __restrict__ chances,
                                        i64 n_rows, i64 n_cells, i64* __restrict__ members) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        // The whole part of this number chooses the tree, and its fraction the member.
        const double chance = chances[cell] * trees.n_trees;
        const i64 tree = (i64)chance;
        const i64 offset = trees.offsets[cell / n_rows * trees.n_trees + tree];
        const u8* row = bins + cell % n_rows * n_columns;
        i32 link = 0;
        do {
            const Node node = ((const Node*)trees.nodes)[offset + link];
            const u32* subset = trees.subsets + (offset + link) * SUBSET_WORDS;
            link = goes_left(node.rule, subset, row[node.column]) ? node.left : node.right;
        } while (link >= 0);
        const i64 start = trees.entry_offsets[offset + ~link];
        const i64 stop = trees.entry_offsets[offset + ~link + 1];
        members[cell] = trees.labels[start + (i64)((chance - tree) * (stop - start))];
    }
}
