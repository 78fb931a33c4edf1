// Naive Bayes: sums by class, and log-likelihoods. Each floating-point sum belongs to one thread,
// and runs in the order of cpu/bayes.py.

#include "lanes.cuh"

// A thread for each (fit, run, column), so that a warp reads neighbouring cells of one row.
extern "C" __global__ void sum_by_class(
    const double* __restrict__ values, const i64* __restrict__ level_starts,
    const i32* __restrict__ rows, const i64* __restrict__ starts,
    const i64* __restrict__ first_run, const i32* __restrict__ weights, i64 n_fits, i64 n_rows,
    i64 n_columns, i32 n_classes, double* __restrict__ moments, i32* __restrict__ counts) {
    const i64 n_runs = first_run[n_classes];
    for (i64 item = thread_index(); item < n_fits * n_runs * n_columns; item += thread_count()) {
        const i64 column = item % n_columns, run = item / n_columns % n_runs;
        const i64 fit = item / n_columns / n_runs;
        const i64 begin = starts[run], end = starts[run + 1];
        const i32* copies = weights + fit * n_rows;

        if (level_starts[column + 1] > level_starts[column]) {
            i32 label = 0;
            while (first_run[label + 1] <= run) ++label;
            i32* levels =
                counts + (fit * n_classes + label) * level_starts[n_columns] + level_starts[column];
            for (i64 i = begin; i < end; ++i) {
                const double value = values[rows[i] * n_columns + column];
                const i32 weight = copies[rows[i]];
                if (weight > 0 && !is_gap(value)) atomicAdd(levels + (i32)value, weight);
            }
            continue;
        }

        double total = 0.0, mean = 0.0, squares = 0.0;
        for (i64 i = begin; i < end; ++i) {
            const double value = values[rows[i] * n_columns + column];
            if (is_gap(value)) continue;
            total += (double)copies[rows[i]];
            mean += (double)copies[rows[i]] * value;
        }
        mean /= total > 1.0 ? total : 1.0;
        for (i64 i = begin; i < end; ++i) {
            const double deviation = values[rows[i] * n_columns + column] - mean;
            if (!is_gap(deviation)) squares += (double)copies[rows[i]] * (deviation * deviation);
        }
        moments[3 * item] = total;
        moments[3 * item + 1] = mean;
        moments[3 * item + 2] = squares;
    }
}

// A thread for each (query, class).
extern "C" __global__ void log_likelihood(
    const double* __restrict__ values, const i64* __restrict__ level_starts,
    const double* __restrict__ gaussians, const double* __restrict__ log_shares,
    const i32* __restrict__ fits, const i32* __restrict__ rows, i64 n_queries, i64 n_columns,
    i64 n_classes, double* __restrict__ result) {
    for (i64 item = thread_index(); item < n_queries * n_classes; item += thread_count()) {
        const i64 query = item / n_classes;
        const i64 model = fits[query] * n_classes + item % n_classes;
        const double* cells = values + rows[query] * n_columns;
        double total = 0.0;
        for (i64 column = 0; column < n_columns; ++column) {
            const double value = cells[column];
            if (is_gap(value)) continue;
            if (level_starts[column + 1] > level_starts[column]) {
                const i64 level = level_starts[column] + (i64)value;
                total += log_shares[model * level_starts[n_columns] + level];
            } else {
                const double* gaussian = gaussians + 3 * (model * n_columns + column);
                const double deviation = value - gaussian[0];
                total += gaussian[2] - gaussian[1] * (deviation * deviation);
            }
        }
        result[item] = total;
    }
}
