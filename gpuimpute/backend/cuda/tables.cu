// Steps over a whole table: the twins of ../cpu/tables.py, and a count for each column.
#include "lanes.cuh"

constexpr i32 LEAST_FOR_A_TAIL = 11;

// `counts` starts at zero. The table is read as `n_strips` tables whose rows take turns, so that a
// tall one keeps the whole GPU busy, and neighbouring threads read neighbouring cells.
extern "C" __global__ void count_cells(const bool* __restrict__ cells, i64 n_cells, i64 n_columns,
                                       i64 n_strips, i64* counts) {
    const i64 stride = n_strips * n_columns;
    for (i64 first = thread_index(); first < stride; first += thread_count()) {
        i64 count = 0;
        for (i64 cell = first; cell < n_cells; cell += stride) count += cells[cell];
        if (count) atomic_add(&counts[first % n_columns], count);
    }
}

__device__ inline double distance(double a, double b) { return a < b ? b - a : a - b; }

// A thread walks one tail of one column. `ordered` holds each column's values in ascending order,
// and then its gaps.
extern "C" __global__ void find_stretches(const double* __restrict__ ordered,
                                          const i64* __restrict__ n_gaps, i64 n_rows, i64 n_columns,
                                          double n_ranges, double tail_share, i64 n_few,
                                          double* __restrict__ found) {
    for (i64 tail = thread_index(); tail < 2 * n_columns; tail += thread_count()) {
        const i64 side = tail / n_columns, column = tail % n_columns;
        const i64 count = n_rows - n_gaps[column], last = count ? count - 1 : 0;
        i64 size = (i64)(last * tail_share);
        if (size == 0 && count >= LEAST_FOR_A_TAIL) size = 1;
        // The value that lies k places from this tail's end is `end[inwards * k]`.
        const double* end = ordered + column * n_rows + (side ? last : 0);
        const i64 inwards = side ? -1 : 1;
        const double opposite = end[inwards * (last - size)];
        const bool has_spread = distance(end[inwards * size], opposite) > 0;
        double last_tame = not_a_number(), first_far = not_a_number();
        for (i64 k = size; k > 0 && is_gap(last_tame); k--) {
            const double inner = end[inwards * k], outer = end[inwards * (k - 1)];
            const double range = distance(inner, opposite);
            const bool is_far = range > 0 && distance(outer, inner) > n_ranges * range;
            if (is_far && (has_spread || k <= n_few)) last_tame = inner, first_far = outer;
        }
        found[2 * side * n_columns + column] = last_tame;
        found[(2 * side + 1) * n_columns + column] = first_far;
    }
}

__device__ inline u64 stir(u64 word, u64 multiplier) {
    word *= multiplier;
    return word ^ word >> 31;
}

extern "C" __global__ void random_words(u64 start, i64 n_cells, i64* __restrict__ words) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const u64 word = stir(stir(start + cell, 0x9E3779B97F4A7C15ULL), 0xBF58476D1CE4E5B9ULL);
        words[cell] = stir(word, 0x94D049BB133111EBULL) >> 32;
    }
}
