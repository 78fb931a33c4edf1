// From leaves to neighbours and to fills, through the inverted index. `Backend` has the rules.
#include "trees.cuh"

// A donor's key is weight << 32 | LAST_ROW - row: larger is closer, and 0 is no donor.
constexpr u32 LAST_ROW = 0x7FFFFFFF;
constexpr i64 NO_LEAF = 0x7FFFFFFFFFFFFFFF;

// This many lanes share a leaf. Most leaves are far smaller than a warp.
constexpr i32 LANES_PER_LEAF = 8;

// Room for the closest donors of a query, which are usually the only ones that need sorting.
constexpr i32 CLOSEST_KEYS = 512;

// Rows of the proximity matrix that a thread counts at once, to reuse what it loads.
constexpr i32 ROWS_PER_THREAD = 8;

struct Search {
    const i32* leaves;
    const i64* offsets;
    const i64* starts;
    const i32* members;
    i64 n_queries;
    i64 n_donors;
    i32 n_trees;
    bool by_size;
};

// A query's table is in shared memory if `shared_size` keys hold it, and otherwise in the block's
// `spill_size` keys of `spill`.
struct Tables {
    u64* spill;
    i64 spill_size;
    i64 shared_size;
};

extern "C" __global__ void count_members(const i32* __restrict__ leaves,
                                         const i64* __restrict__ offsets, i64 n_rows, i64 n_cells,
                                         i32* sizes) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count())
        if (leaves[cell] >= 0) atomicAdd(&sizes[offsets[cell / n_rows] + leaves[cell]], 1);
}

// Keys that sort the rows of some trees by leaf, then by row. `offsets` starts at the first tree.
extern "C" __global__ void key_members(const i32* __restrict__ leaves,
                                       const i64* __restrict__ offsets, i64 n_rows, i64 n_cells,
                                       i64* __restrict__ keys) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const i64 slot = offsets[cell / n_rows] - offsets[0] + leaves[cell];
        keys[cell] = leaves[cell] < 0 ? NO_LEAF : slot << 32 | cell % n_rows;
    }
}

// `uncapped_starts` is where each leaf would start if it kept all of its rows.
extern "C" __global__ void place_members(const i64* __restrict__ keys, i64 n_keys,
                                         const i64* __restrict__ offsets, i32 first_tree,
                                         i32 n_trees, const i64* __restrict__ uncapped_starts,
                                         const i64* __restrict__ starts,
                                         i32* __restrict__ members) {
    for (i64 i = thread_index(); i < n_keys && keys[i] != NO_LEAF; i += thread_count()) {
        const i64 slot = offsets[0] + (keys[i] >> 32);
        const i64 first = uncapped_starts[slot] - uncapped_starts[offsets[0]], j = i - first;
        const i64 size = uncapped_starts[slot + 1] - uncapped_starts[slot];
        const i64 kept = starts[slot + 1] - starts[slot];
        if (j >= kept) continue;
        i64 rank = j;
        if (kept < size)
            rank = (j * size + mix(first_tree + run_of(offsets, n_trees, slot)) % size) / kept;
        members[starts[slot] + j] = (i32)keys[first + rank];
    }
}

struct Mates {
    const i32* rows;
    i32 size;
};

__device__ inline Mates mates_of(const Search& search, i64 query, i32 tree) {
    const i32 leaf = search.leaves[tree * search.n_queries + query];
    if (leaf < 0) return {nullptr, 0};
    const i64* start = search.starts + search.offsets[tree] + leaf;
    return {search.members + start[0], (i32)(start[1] - start[0])};
}

// The most leaf-mates that any query has, counting a donor once for each tree.
extern "C" __global__ void count_mates(Search search, i64* most) {
    i64 mine = 0;
    for (i64 query = thread_index(); query < search.n_queries; query += thread_count()) {
        i64 total = 0;
        for (i32 tree = 0; tree < search.n_trees; tree++)
            total += mates_of(search, query, tree).size;
        mine = max(mine, total);
    }
    mine = warp_max(mine);
    if (lane_index() == 0) atomicMax(most, mine);
}

// A bitonic network in which every exchange points the same way, so that any size will do.
__device__ inline void sort_falling(u64* keys, i32 size) {
    for (i32 run = 1; run < size; run *= 2) {
        for (i32 gap = run; gap > 0; gap /= 2) {
            for (i32 pair = threadIdx.x;; pair += blockDim.x) {
                const i32 low = 2 * pair - (pair & (gap - 1));
                if (low >= size) break;
                const i32 high = gap == run ? low ^ (2 * run - 1) : low + gap;
                if (high >= size) continue;
                const u64 first = keys[low], second = keys[high];
                if (first < second) keys[low] = second, keys[high] = first;
            }
            __syncthreads();
        }
    }
}

struct Table {
    u64* keys;
    u32 size;
};

__device__ inline Table hash_mates(const Search& search, i64 query, u64* keys, u32 size) {
    for (u32 i = threadIdx.x; i < size; i += blockDim.x) keys[i] = 0;
    __syncthreads();

    u32* halves = (u32*)keys;
    for (i32 tree = threadIdx.x / LANES_PER_LEAF; tree < search.n_trees;
         tree += blockDim.x / LANES_PER_LEAF) {
        const Mates mates = mates_of(search, query, tree);
        const u32 weight = search.by_size ? max(1, LEAF_UNIT / max(mates.size, 1)) : 1;
        for (i32 i = threadIdx.x % LANES_PER_LEAF; i < mates.size; i += LANES_PER_LEAF) {
            const u32 name = LAST_ROW - mates.rows[i];
            u32 place = (u64)mix(name) * size >> 32;
            for (;; place = place + 1 < size ? place + 1 : 0) {
                const u32 holder = atomicCAS(&halves[2 * place], 0u, name);
                if (holder == 0 || holder == name) break;
            }
            atomicAdd(&halves[2 * place + 1], weight);
        }
    }
    __syncthreads();
    return {keys, size};
}

// The whole block sums a query's leaf-mates in a hash table.
__device__ inline Table sum_mates(const Search& search, const Tables& tables, i64 query) {
    extern __shared__ u64 shared_keys[];
    __shared__ u64 n_mates;
    __syncthreads();
    if (threadIdx.x == 0) n_mates = 0;
    __syncthreads();
    i64 mine = 0;
    for (i32 tree = threadIdx.x; tree < search.n_trees; tree += blockDim.x)
        mine += mates_of(search, query, tree).size;
    mine = warp_sum(mine);
    if (lane_index() == 0) atomicAdd(&n_mates, (u64)mine);
    __syncthreads();

    const i64 most = min((i64)n_mates, search.n_donors);
    const u32 size = most + most / 2 + 1;  // as `table_size` in neighbours.py
    // Two calls, so that each is compiled with the atomics of its own kind of memory.
    if (size <= tables.shared_size) return hash_mates(search, query, shared_keys, size);
    return hash_mates(search, query, tables.spill + blockIdx.x * tables.spill_size, size);
}

// The `size` closest donors, in order.
struct Ranking {
    const u64* keys;
    i32 size;
    bool is_whole;  // there is no other donor
    __device__ i64 row(i32 rank) const { return LAST_ROW - (u32)keys[rank]; }
    __device__ i32 weight(i32 rank) const { return keys[rank] >> 32; }
};

// Sorts the table in place.
__device__ inline Ranking rank_all(const Table& table) {
    __shared__ i32 n_distinct;
    if (threadIdx.x == 0) n_distinct = 0;
    // Close the holes in place: a round writes only where earlier rounds and itself have read.
    for (u32 first = 0; first < table.size; first += BLOCK) {
        const u64 key = first + threadIdx.x < table.size ? table.keys[first + threadIdx.x] : 0;
        __syncthreads();
        if (key) table.keys[atomicAdd(&n_distinct, 1)] = key;
    }
    __syncthreads();
    const i32 n_ranked = n_distinct;
    sort_falling(table.keys, n_ranked);
    return {table.keys, n_ranked, true};
}

// Ranks some of the closest donors, usually a few times k. Each of t teams finds the best key in
// its part of the table; about t ln t keys reach the lowest of those, however large the table is.
__device__ inline Ranking rank_closest(const Table& table, i64 k) {
    __shared__ u64 closest[CLOSEST_KEYS];
    __shared__ u64 bar;
    __shared__ i32 n_closest;
    if (threadIdx.x == 0) bar = ~0ULL, n_closest = 0;
    __syncthreads();
    u64 best = 0;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < table.size; i += BLOCK) best = max(best, table.keys[i]);
    const i32 team_size = BLOCK / (k <= 32 ? 32 : 64);
    for (i32 step = 1; step < team_size; step *= 2)
        best = max(best, __shfl_xor_sync(ALL_LANES, best, step));
    best = warp_min(best);
    if (lane_index() == 0) atomicMin(&bar, best);
    __syncthreads();
    const u64 least = bar;
    for (u32 i = threadIdx.x; i < table.size; i += BLOCK) {
        const u64 key = table.keys[i];
        if (key == 0 || key < least) continue;
        const i32 place = atomicAdd(&n_closest, 1);
        if (place < CLOSEST_KEYS) closest[place] = key;
    }
    __syncthreads();
    const i32 n_ranked = n_closest;
    if (n_ranked > CLOSEST_KEYS) return {closest, 0, false};
    sort_falling(closest, n_ranked);
    return {closest, n_ranked, least == 0};
}

extern "C" __global__ void __launch_bounds__(BLOCK, 4)
    find_nearest(Search search, Tables tables, i64 k, i32* __restrict__ rows,
                 i32* __restrict__ weights) {
    for (i64 query = blockIdx.x; query < search.n_queries; query += gridDim.x) {
        const Table table = sum_mates(search, tables, query);
        Ranking ranking = rank_closest(table, k);
        if (ranking.size < k && !ranking.is_whole) ranking = rank_all(table);
        for (i32 rank = threadIdx.x; rank < k; rank += blockDim.x) {
            rows[query * k + rank] = rank < ranking.size ? ranking.row(rank) : -1;
            weights[query * k + rank] = rank < ranking.size ? ranking.weight(rank) : 0;
        }
    }
}

// One sweep over the donors for each level among them, in rising order, needs no table of votes.
__device__ inline double vote(const Ranking& ranking, i32 n_ranks, const double* values,
                              i64 stride) {
    double winner = 0.0;
    i64 most_votes = 0;
    for (double level = 0.0; level < infinity();) {
        double next = infinity();
        i64 votes = 0;
#pragma unroll 4
        for (i32 rank = 0; rank < n_ranks; rank++) {
            const double value = values[ranking.row(rank) * stride];
            if (value == level) votes += ranking.weight(rank);
            if (value > level && value < next) next = value;
        }
        if (votes > most_votes) most_votes = votes, winner = level;
        level = next;
    }
    return winner;
}

// Fills a cell from the first k donors that are observed in `values`. Returns false, and leaves the
// cell alone, if the ranking ends too soon.
__device__ inline bool fill_cell(const Ranking& ranking, i64 k, const double* values, i64 stride,
                                 bool is_category, double& cell) {
    constexpr i32 AHEAD = 4;  // values that are loaded before the first is used
    double total = 0.0;
    i64 total_weight = 0;
    i32 n_ranks = 0, n_used = 0;
    for (i32 first = 0; first < ranking.size && n_used < k; first += AHEAD) {
        double loaded[AHEAD];
#pragma unroll
        for (i32 i = 0; i < AHEAD; i++)
            loaded[i] = values[ranking.row(min(first + i, ranking.size - 1)) * stride];
#pragma unroll
        for (i32 i = 0; i < AHEAD; i++) {
            if (first + i >= ranking.size || n_used == k || is_gap(loaded[i])) continue;
            total += ranking.weight(first + i) * loaded[i];
            total_weight += ranking.weight(first + i);
            n_ranks = first + i + 1;
            n_used++;
        }
    }
    if (n_used < k && !ranking.is_whole) return false;
    if (n_used) cell = is_category ? vote(ranking, n_ranks, values, stride) : total / total_weight;
    return true;
}

// A block ranks a query's donors, and then a thread fills each wanted cell. `fills` starts as NaN.
extern "C" __global__ void __launch_bounds__(BLOCK, 4)
    fill_queries(Search search, Tables tables, i64 k, const double* __restrict__ donors,
                 const i32* __restrict__ n_levels, const bool* __restrict__ wanted,
                 const bool* __restrict__ any_wanted, i64 n_columns, double* __restrict__ fills) {
    __shared__ u32 falls_short;
    for (i64 query = blockIdx.x; query < search.n_queries; query += gridDim.x) {
        if (!any_wanted[query]) continue;
        const Table table = sum_mates(search, tables, query);
        if (threadIdx.x == 0) falls_short = 0;
        for (Ranking ranking = rank_closest(table, k);; ranking = rank_all(table)) {
            for (i64 column = threadIdx.x; column < n_columns; column += BLOCK) {
                const i64 cell = query * n_columns + column;
                if (!wanted[cell]) continue;
                const bool is_category = n_levels[column];
                if (!fill_cell(ranking, k, donors + column, n_columns, is_category, fills[cell]))
                    atomicOr(&falls_short, 1u);
            }
            __syncthreads();
            if (ranking.is_whole || !falls_short) break;
        }
    }
}

// A thread sums one feature over one leaf, in the order of its members.
extern "C" __global__ void sum_leaves(const i64* __restrict__ starts,
                                      const i32* __restrict__ members, bool by_size,
                                      const double* __restrict__ features, i64 width, i64 n_cells,
                                      double* __restrict__ sums) {
    for (i64 cell = thread_index(); cell < n_cells; cell += thread_count()) {
        const i64 first = starts[cell / width], end = starts[cell / width + 1];
        const double* feature = features + cell % width;
        double sum = 0.0;
        for (i64 i = first; i < end; i++) sum += feature[members[i] * width];
        sums[cell] = by_size && end > first ? sum / (end - first) : sum;
    }
}

extern "C" __global__ void add_leaves(const i32* __restrict__ leaves,
                                      const i64* __restrict__ offsets, i32 n_trees,
                                      const double* __restrict__ sums, i64 n_queries, i64 width,
                                      double* __restrict__ result) {
    for (i64 cell = thread_index(); cell < n_queries * width; cell += thread_count()) {
        const i64 query = cell / width, feature = cell % width;
        double total = result[cell];
        for (i32 tree = 0; tree < n_trees; tree++) {
            const i32 leaf = leaves[tree * n_queries + query];
            if (leaf >= 0) total += sums[(offsets[tree] - offsets[0] + leaf) * width + feature];
        }
        result[cell] = total;
    }
}

extern "C" __global__ void count_pairs(const i32* __restrict__ leaves, i32 n_trees, i64 n_rows,
                                       i64 n_strips, i32* __restrict__ counts) {
    for (i64 strip = thread_index(); strip < n_strips; strip += thread_count()) {
        const i64 first = strip / n_rows * ROWS_PER_THREAD, other = strip % n_rows;
        i32 shared[ROWS_PER_THREAD] = {};
        for (i32 tree = 0; tree < n_trees; tree++) {
            const i32* own = leaves + tree * n_rows;
            const i32 leaf = own[other];
            if (leaf < 0) continue;
#pragma unroll
            for (i32 i = 0; i < ROWS_PER_THREAD; i++)
                shared[i] += own[min(first + i, n_rows - 1)] == leaf;
        }
#pragma unroll
        for (i32 i = 0; i < ROWS_PER_THREAD; i++)
            if (first + i < n_rows) counts[(first + i) * n_rows + other] = shared[i];
    }
}
