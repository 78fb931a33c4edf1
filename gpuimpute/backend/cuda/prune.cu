// Error-based pruning, a thread for each tree. cpu/prune.py explains the rule.

#include "lanes.cuh"

constexpr i32 NODE_FIELDS = 4, LEFT_LINK = 2, RIGHT_LINK = 3;
constexpr i32 SERIES_TERMS = 40;
constexpr double SLACK = 0.1;

struct Pruning {
    double z;
    double surprise;
    double unit;
};

__device__ inline double normal_limit(double n, double wrong, double z) {
    if (wrong + 0.5 >= n) return n;
    const double share = (wrong + 0.5) / n;
    const double spread = sqrt(share * (1.0 - share) / n + z * z / (4.0 * n * n));
    return n * (share + z * z / (2.0 * n) + z * spread) / (1.0 + z * z / n);
}

__device__ inline double leaf_errors(const i32* counts, i64 n_classes, Pruning rule) {
    i64 total = 0, most = 0;
    for (i64 label = 0; label < n_classes; ++label) {
        total += counts[label];
        if (counts[label] > most) most = counts[label];
    }
    const double rows = (double)total / rule.unit, n = rows > 1.0 ? rows : 1.0;
    const double wrong = (double)(total - most) / rule.unit;
    if (wrong >= 1.0) return normal_limit(n, wrong, rule.z);
    const double x = rule.surprise / n;
    double excess = 0.0;
    for (i32 term = SERIES_TERMS; term > 0; --term) excess = (1.0 + excess) * (x / term);
    const double pure = n * (excess / (1.0 + excess));
    return pure + wrong * (normal_limit(n, 1.0, rule.z) - pure);
}

// A thread for each leaf.
extern "C" __global__ void count_leaf_classes(
    const i64* __restrict__ entry_offsets, const i32* __restrict__ labels,
    const float* __restrict__ shares, const i32* __restrict__ leaf_weights, i64 n_slots,
    i64 n_classes, i32* __restrict__ leaf_counts) {
    for (i64 slot = thread_index(); slot < n_slots; slot += thread_count()) {
        for (i64 entry = entry_offsets[slot]; entry < entry_offsets[slot + 1]; ++entry) {
            const double weight = (double)shares[entry] * (double)leaf_weights[slot];
            leaf_counts[slot * n_classes + labels[entry]] = (i32)(weight + 0.5);
        }
    }
}

// `parents` starts at -1, and marks the nodes that were visited, so that no stack is needed.
extern "C" __global__ void prune_trees(
    const i64* __restrict__ offsets, i64 n_trees, i64 n_classes, Pruning rule,
    i32* __restrict__ nodes, i32* __restrict__ leaf_counts, i32* __restrict__ node_counts,
    i32* __restrict__ parents, double* __restrict__ errors) {
    for (i64 tree = thread_index(); tree < n_trees; tree += thread_count()) {
        const i64 base = offsets[tree];
        i32 node = 0;
        while (true) {
            const i64 slot = base + node;
            const i32 left = nodes[slot * NODE_FIELDS + LEFT_LINK];
            const i32 right = nodes[slot * NODE_FIELDS + RIGHT_LINK];
            const i32 child = left > 0 && parents[base + left] < 0 ? left : right;
            if (child > 0 && parents[base + child] < 0) {
                parents[base + child] = node;
                node = child;
                continue;
            }
            if (node == 0) break;

            i32* own = node_counts + slot * n_classes;
            double below = 0.0;
            for (i32 side = LEFT_LINK; side <= RIGHT_LINK; ++side) {
                const i32 link = side == LEFT_LINK ? left : right;
                const i32* theirs = link > 0 ? node_counts + (base + link) * n_classes
                                             : leaf_counts + (base + ~link) * n_classes;
                below += link > 0 ? errors[base + link] : leaf_errors(theirs, n_classes, rule);
                for (i64 label = 0; label < n_classes; ++label) own[label] += theirs[label];
            }
            errors[slot] = below;
            if (leaf_errors(own, n_classes, rule) <= below + SLACK) {
                for (i64 label = 0; label < n_classes; ++label) {
                    leaf_counts[slot * n_classes + label] = own[label];
                }
                i32* above = nodes + (base + parents[slot]) * NODE_FIELDS;
                for (i32 side = LEFT_LINK; side <= RIGHT_LINK; ++side) {
                    if (above[side] == node) above[side] = ~node;
                }
            }
            node = parents[slot];
        }
    }
}
