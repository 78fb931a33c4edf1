// What both splitters share while a chunk of trees grows. cpu/growth.py defines the result.
//
// The samples of all trees lie in one array, and a node is a range of positions in it. A split
// moves the range to the same positions of a second array, left child first. Each leaf is then
// known by its first position, and each inner node by the first position of its right child.
// Those are the same positions, so nothing is allocated: a prefix sum turns them into slots.
//
// A block is one warp. It takes a whole subtree of at most `tile_rows` samples, or a tile of that
// many from a larger node. All sums are integers, so their order does not matter.
#include "trees.cuh"

constexpr i32 CLASS_SHIFT = 5;
constexpr i32 MAX_TILE_ROWS = 1024;  // a lane has a bit of one word for each of its samples

// The occupancy to compile for. Left to aim higher, the assembler spills registers to get there.
constexpr i32 WARPS_PER_SM = 16;

struct Plan {
    Bags bags;
    const u8* bins;
    const i64* targets;
    const bool* unordered;
    const i32* target_of;
    const i32* n_classes;
    const i32* columns;
    const i32* n_columns;
    const i32* max_features;
    const i32* min_leaf;
    const i32* min_split;
    const i64* entropies;
    i64 row_stride;
    i64 column_stride;
    i32 max_depth;
    i32 tile_rows;
    i32 n_planes;
};

struct Chunk {
    i64* samples;
    i32* nodes;
    u32* subsets;
    u8* starts_leaf;
    i64 n_positions;
};

// The nodes that wait: `counts` holds the number of large ones, of their tiles, and of small ones.
struct Queue {
    i32* counts;
    i32* large;
    i32* tiles;
    i32* small;
};

// The large nodes of this level. Those from `first` up to `last` have `tally_words` of `tallies`.
struct Level {
    const i32* large;
    const i32* tiles;
    i32* states;
    u32* tallies;
    i64 tally_words;
    i32 first;
    i32 last;
};

struct __align__(16) Sample {
    i64 target;  // a number in fixed point, or class << CLASS_SHIFT | group
    i32 row, weight;
};

struct __align__(16) Task {
    i32 start, size, forest, depth;
    u32 key;
    u32 link;     // the parent's position * 2, plus 1 for a right child
    i32 side;     // which of the two arrays holds the samples
    i32 attempt;  // above 0 for a large node whose first columns had no valid split
};
constexpr i32 TASK_WORDS = 8;

struct Summary {
    i64 target_sum;
    i32 weight, varies;
};

constexpr i32 NO_COLUMN = -1;
constexpr i32 TRY_AGAIN = -2;  // at the next level; `rule` is then the number of that attempt

struct Split {
    i32 column, rule;
};

// The samples that went to one side. Their targets vary if some bit is both set and clear.
struct Side {
    i64 target_sum;
    u32 set[2], clear[2];
    i32 size, weight;
    i32 group_weights[SPLIT_CLASSES];
};

// A large node's sums, what is decided for it, and its children's sums. Starts at zero.
struct State {
    Summary summary;
    i32 group_weights[SPLIT_CLASSES];
    Split split;
    u32 subset[SUBSET_WORDS];
    Side sides[2];
};
constexpr i32 STATE_WORDS = 126;

static_assert(sizeof(Task) == 4 * TASK_WORDS && sizeof(State) == 4 * STATE_WORDS, "see grow.py");

// A node as a splitter sees it. With a tile, `samples` are the tile's and the sums are the node's.
struct View {
    const Sample* samples;
    const i32* group_weights;
    i64 target_sum;
    i32 size, weight, forest;
    u32 key;
    u32 groups;  // a bit for each group that is present; 0 for a numeric target
};

__device__ inline Sample* samples_of(const Chunk& chunk, i32 side, i32 start) {
    return (Sample*)chunk.samples + side * chunk.n_positions + start;
}

__device__ inline i32 group_of(const Sample& sample) { return sample.target & (SPLIT_CLASSES - 1); }

__device__ inline i32 column_at(const Plan& plan, i32 forest, i32 place) {
    return plan.columns[forest * plan.column_stride + place];
}

__device__ inline i32 bin_of(const Plan& plan, i32 row, i32 column) {
    return plan.bins[row * plan.row_stride + column];
}

// A 64-bit sum as two words and a carry: in shared memory a 64-bit atomic is a retry loop.
__device__ inline void add_wide(u32* low, u32* high, i64 amount) {
    const u32 before = atomicAdd(low, (u32)amount);
    atomicAdd(high, (u32)(amount >> 32) + (before + (u32)amount < before));
}

__device__ inline i64 join_wide(u32 low, u32 high) { return (i64)((u64)high << 32 | low); }

__device__ inline double variance_gain(const View& node, i32 on_left, i64 left_sum) {
    const double excess = (double)left_sum - on_left * ((double)node.target_sum / node.weight);
    return excess * excess / ((double)on_left * (double)(node.weight - on_left));
}

// Sums up samples, with their weight by group in the shared `group_weights`.
__device__ inline Summary summarise(const Sample* samples, i32 size, i64 first_target,
                                    bool classifies, i32* group_weights) {
    __syncwarp();
    group_weights[lane_index()] = 0;
    __syncwarp();
    i64 target_sum = 0;
    i32 weight = 0;
    bool varies = false;
    for (i32 i = lane_index(); i < size; i += WARP) {
        const Sample sample = samples[i];
        weight += sample.weight;
        varies |= sample.target != first_target;
        if (classifies) atomicAdd(&group_weights[group_of(sample)], sample.weight);
        else target_sum += sample.weight * sample.target;
    }
    __syncwarp();
    if (!classifies) target_sum = warp_sum(target_sum);
    return {target_sum, warp_sum(weight), __any_sync(ALL_LANES, varies)};
}

__device__ inline bool may_split(const Plan& plan, const Task& task, const Summary& summary) {
    return summary.varies && task.depth < plan.max_depth &&
           summary.weight >= plan.min_split[task.forest] &&
           summary.weight / 2 >= plan.min_leaf[task.forest];
}

__device__ inline View view_of(const Chunk& chunk, const Task& task, const Summary& summary,
                               const i32* group_weights) {
    const u32 groups = __ballot_sync(ALL_LANES, group_weights[lane_index()] > 0);
    return {samples_of(chunk, task.side, task.start),
            group_weights,
            summary.target_sum,
            task.size,
            summary.weight,
            task.forest,
            task.key,
            groups};
}

// Bit r says whether this lane's sample of round r goes left.
__device__ inline u32 find_sides(const Plan& plan, const Sample* samples, i32 size, Split split,
                                 const u32* subset) {
    constexpr i32 AHEAD = 4;  // bins that are loaded before the first is used
    u32 sides = 0;
    for (i32 first = lane_index(); first < size; first += AHEAD * WARP) {
        i32 bins[AHEAD];
#pragma unroll
        for (i32 j = 0; j < AHEAD; j++)
            bins[j] = bin_of(plan, samples[min(first + j * WARP, size - 1)].row, split.column);
#pragma unroll
        for (i32 j = 0; j < AHEAD; j++)
            if (first + j * WARP < size && goes_left(split.rule, subset, bins[j]))
                sides |= 1u << (first / WARP + j);
    }
    return sides;
}

// Writes the samples that go left upwards from `left`, and the others downwards from below
// `right`. Returns how many went left.
__device__ inline i32 scatter(const Sample* samples, i32 size, u32 sides, Sample* left,
                              Sample* right) {
    i32 n_left = 0;
    for (i32 first = 0; first < size; first += WARP, sides >>= 1) {
        const i32 i = first + lane_index();
        const Sample sample = samples[min(i, size - 1)];
        const bool is_left = sides & 1;
        const u32 lefts = __ballot_sync(ALL_LANES, is_left);
        const i32 lefts_before = n_left + rank_in(lefts);
        if (i < size) *(is_left ? left + lefts_before : right - 1 - (i - lefts_before)) = sample;
        n_left += __popc(lefts);
    }
    return n_left;
}

// Leaves are read from the first of the two arrays.
__device__ inline void settle(const Chunk& chunk, i32 side, i32 start, i32 size) {
    for (i32 i = lane_index(); i < size * side; i += WARP)
        samples_of(chunk, 0, start)[i] = samples_of(chunk, 1, start)[i];
}

__device__ inline void link_to(const Chunk& chunk, const Task& task, i32 target) {
    Node& parent = ((Node*)chunk.nodes)[task.link / 2];
    (task.link % 2 ? parent.right : parent.left) = target;
}

__device__ inline void record_leaf(const Chunk& chunk, const Task& task) {
    if (lane_index() > 0) return;
    chunk.starts_leaf[task.start] = 1;
    link_to(chunk, task, ~task.start);
}

__device__ inline void record_split(const Chunk& chunk, const Task& task, Split split,
                                    const u32* subset, i32 n_left) {
    const i64 position = task.start + n_left;
    if (split.rule == SUBSET_RULE && lane_index() < SUBSET_WORDS)
        chunk.subsets[position * SUBSET_WORDS + lane_index()] = subset[lane_index()];
    if (lane_index() > 0) return;
    ((Node*)chunk.nodes)[position].column = split.column;
    ((Node*)chunk.nodes)[position].rule = split.rule;
    link_to(chunk, task, position);
}

__device__ inline Task child_of(const Task& task, i32 n_left, bool is_right) {
    const i32 middle = task.start + n_left;
    return {is_right ? middle : task.start,
            is_right ? task.size - n_left : n_left,
            task.forest,
            task.depth + 1,
            derive(task.key, is_right),
            2u * middle + is_right,
            1 - task.side,
            0};
}

// Grows a small node to its leaves. `find_split(view)` leaves a subset rule in `subset`.
template <class FindSplit>
__device__ inline void finish_subtree(const Plan& plan, const Chunk& chunk, Task task,
                                      const u32* subset, FindSplit find_split) {
    // The smaller child goes first, so the stack is as deep as the logarithm of the size.
    __shared__ Task stack[11];
    static_assert(MAX_TILE_ROWS < 1 << 11, "the stack is too shallow");
    __shared__ i32 group_weights[SPLIT_CLASSES];
    const bool classifies = plan.n_classes[task.forest] > 0;
    for (i32 n_waiting = 0;;) {
        const Sample* samples = samples_of(chunk, task.side, task.start);
        Split split = {NO_COLUMN, 0};
        if (task.size > 1) {
            const Summary summary =
                summarise(samples, task.size, samples[0].target, classifies, group_weights);
            if (may_split(plan, task, summary))
                split = find_split(view_of(chunk, task, summary, group_weights));
        }
        if (split.column == NO_COLUMN) {
            settle(chunk, task.side, task.start, task.size);
            record_leaf(chunk, task);
            if (n_waiting == 0) return;
            task = stack[--n_waiting];
        } else {
            Sample* moved = samples_of(chunk, 1 - task.side, task.start);
            const u32 sides = find_sides(plan, samples, task.size, split, subset);
            const i32 n_left = scatter(samples, task.size, sides, moved, moved + task.size);
            record_split(chunk, task, split, subset, n_left);
            const bool right_first = 2 * n_left > task.size;
            if (lane_index() == 0) stack[n_waiting] = child_of(task, n_left, !right_first);
            n_waiting++;
            task = child_of(task, n_left, right_first);
        }
        __syncwarp();
    }
}

// A tile of a large node.
struct Tile {
    Task task;
    State* state;
    i32 node, start, size;
};

__device__ inline Tile tile_of(const Plan& plan, const Level& level, i64 number) {
    const i32 node = level.tiles[2 * number], start = level.tiles[2 * number + 1];
    const Task task = ((const Task*)level.large)[node];
    return {task, (State*)level.states + node, node, start,
            min(plan.tile_rows, task.start + task.size - start)};
}

__device__ inline bool needs_tally(const Plan& plan, const Level& level, const Tile& tile) {
    return level.first <= tile.node && tile.node < level.last &&
           may_split(plan, tile.task, tile.state->summary);
}

__device__ inline View view_of(const Chunk& chunk, const Tile& tile) {
    View view = view_of(chunk, tile.task, tile.state->summary, tile.state->group_weights);
    view.samples = samples_of(chunk, tile.task.side, tile.start);
    view.size = tile.size;
    return view;
}

__device__ inline u32* tallies_of(const Level& level, i32 node) {
    return level.tallies + (node - level.first) * level.tally_words;
}
