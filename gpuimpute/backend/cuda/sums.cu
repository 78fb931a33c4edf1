// Sums whose order is fixed, so that they equal the CPU's whatever the number of threads.

#include "lanes.cuh"

// A thread for each total. Its terms are values[starts[total]] up to values[starts[total + 1]].
extern "C" __global__ void add_in_order(const double* __restrict__ values,
                                        const i64* __restrict__ starts, i64 n_totals,
                                        double* __restrict__ totals) {
    for (i64 total = thread_index(); total < n_totals; total += thread_count()) {
        double sum = totals[total];
        for (i64 i = starts[total]; i < starts[total + 1]; ++i) sum += values[i];
        totals[total] = sum;
    }
}
