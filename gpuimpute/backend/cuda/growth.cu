// The steps of growing that do not depend on the splitter. samples.cuh explains the layout.
#include "samples.cuh"

__device__ inline i32 count_drawn(const Bags& bags, i32 forest, u32 bag_key, i32 first, i32 end) {
    i32 size = 0;
    for (i32 row = first + lane_index(); row < end; row += WARP)
        size += weight_in_tree(bags, forest, bag_key, row) > 0;
    return warp_sum(size);
}

// In these two kernels a block takes `tile_rows` rows of one tree.
extern "C" __global__ void count_bags(Bags bags, i32 tile_rows, i32 tiles_per_tree, i64 n_tiles,
                                      i32* sizes) {
    for (i64 tile = blockIdx.x; tile < n_tiles; tile += gridDim.x) {
        const i32 tree = tile / tiles_per_tree, first = tile % tiles_per_tree * tile_rows;
        const i32 end = min((i64)first + tile_rows, bags.n_rows);
        const u32 bag_key = stream_key(bags, tree, BAG_STREAM);
        const i32 size = count_drawn(bags, tree / bags.n_trees, bag_key, first, end);
        if (lane_index() == 0) atomicAdd(&sizes[tree], size);
    }
}

// `cursors` starts as each tree's first position. They share a few cache lines, so a tile counts
// first, and reserves its places with one atomic.
extern "C" __global__ void draw_bags(Plan plan, Chunk chunk, i32 first_tree, i32 tiles_per_tree,
                                     i64 n_tiles, i32* cursors) {
    for (i64 tile = blockIdx.x; tile < n_tiles; tile += gridDim.x) {
        const i32 tree = first_tree + tile / tiles_per_tree, forest = tree / plan.bags.n_trees;
        const i32 first = tile % tiles_per_tree * plan.tile_rows;
        const i32 end = min((i64)first + plan.tile_rows, plan.bags.n_rows);
        const u32 bag_key = stream_key(plan.bags, tree, BAG_STREAM);
        const u32 class_key = stream_key(plan.bags, tree, CLASS_STREAM);
        const i32 n_classes = plan.n_classes[forest];
        const i64* targets = plan.targets + plan.target_of[forest] * plan.bags.n_rows;
        const i32 size = count_drawn(plan.bags, forest, bag_key, first, end);
        i32 next = 0;
        if (lane_index() == 0) next = atomicAdd(&cursors[tree - first_tree], size);
        next = from_lane(next, 0);
        for (i32 base = first; base < end; base += WARP) {
            const i32 row = base + lane_index();
            const i32 weight = row < end ? weight_in_tree(plan.bags, forest, bag_key, row) : 0;
            const u32 drawn = __ballot_sync(ALL_LANES, weight > 0);
            const i32 position = next + rank_in(drawn);
            next += __popc(drawn);
            if (weight <= 0) continue;
            i64 target = targets[row];
            if (n_classes) {
                const i64 group = n_classes > SPLIT_CLASSES ? derive(class_key, target) : target;
                target = target << CLASS_SHIFT | group % SPLIT_CLASSES;
            }
            *samples_of(chunk, 0, position) = {target, row, weight};
        }
    }
}

// Returns the task's number among the large nodes, or -1.
__device__ inline i32 enqueue(const Plan& plan, const Queue& queue, const Task& task) {
    if (task.size <= plan.tile_rows) {
        if (lane_index() == 0) ((Task*)queue.small)[atomicAdd(&queue.counts[2], 1)] = task;
        return -1;
    }
    const i32 n_tiles = (task.size - 1) / plan.tile_rows + 1;
    i32 node = 0, first_tile = 0;
    if (lane_index() == 0) {
        node = atomicAdd(&queue.counts[0], 1);
        first_tile = atomicAdd(&queue.counts[1], n_tiles);
        ((Task*)queue.large)[node] = task;
    }
    node = from_lane(node, 0);
    i32* tiles = queue.tiles + 2 * (i64)from_lane(first_tile, 0);
    for (i32 tile = lane_index(); tile < n_tiles; tile += WARP) {
        tiles[2 * tile] = node;
        tiles[2 * tile + 1] = task.start + tile * plan.tile_rows;
    }
    return node;
}

// A block for each tree. A tree that drew no row owns one position, with a sample of no weight.
extern "C" __global__ void enqueue_roots(Plan plan, Chunk chunk, Queue queue, i32 first_tree,
                                         const i32* tree_starts, const i32* cursors) {
    const i32 tree = first_tree + blockIdx.x, start = tree_starts[blockIdx.x];
    if (cursors[blockIdx.x] == start && lane_index() == 0) *samples_of(chunk, 0, start) = {0, 0, 0};
    const u32 key = stream_key(plan.bags, tree, NODE_STREAM);
    const i32 size = tree_starts[blockIdx.x + 1] - start;
    enqueue(plan, queue, {start, size, tree / plan.bags.n_trees, 0, key, 2u * start + 1, 0, 0});
}

// For the roots. Other nodes are summed up as their parents are partitioned.
extern "C" __global__ void summarise_tiles(Plan plan, Chunk chunk, Level level) {
    __shared__ i32 group_weights[SPLIT_CLASSES];
    const Tile tile = tile_of(plan, level, blockIdx.x);
    const i64 first_target = samples_of(chunk, tile.task.side, tile.task.start)->target;
    const Summary part =
        summarise(samples_of(chunk, tile.task.side, tile.start), tile.size, first_target,
                  plan.n_classes[tile.task.forest] > 0, group_weights);
    if (group_weights[lane_index()])
        atomicAdd(&tile.state->group_weights[lane_index()], group_weights[lane_index()]);
    if (lane_index() > 0) return;
    atomic_add(&tile.state->summary.target_sum, part.target_sum);
    atomicAdd(&tile.state->summary.weight, part.weight);
    atomicOr(&tile.state->summary.varies, part.varies);
}

// One lane's part of a `Side`.
struct Share {
    i64 target_sum;
    u64 set, clear;
    i32 weight;

    __device__ void add(const Sample& sample, bool counts) {
        if (!counts) return;
        target_sum += sample.weight * sample.target;
        set |= sample.target, clear |= ~sample.target, weight += sample.weight;
    }

    __device__ void publish(Side& side, const i32* group_weights, bool classifies) {
        for (i32 step = WARP / 2; step > 0; step /= 2) {
            set |= __shfl_xor_sync(ALL_LANES, set, step);
            clear |= __shfl_xor_sync(ALL_LANES, clear, step);
        }
        target_sum = warp_sum(target_sum), weight = warp_sum(weight);
        const i32 lane = lane_index();
        if (group_weights[lane]) atomicAdd(&side.group_weights[lane], group_weights[lane]);
        if (lane > 1) return;
        atomicOr(&side.set[lane], (u32)(set >> 32 * lane));
        atomicOr(&side.clear[lane], (u32)(clear >> 32 * lane));
        if (lane == 0) atomicAdd(&side.weight, weight);
        else if (!classifies) atomic_add(&side.target_sum, target_sum);
    }
};

// Reads each sample once, to move it and to add it to its child's sums.
extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    partition_tiles(Plan plan, Chunk chunk, Level level) {
    constexpr i32 HELD = 8;  // samples of each lane, whose places two atomics reserve
    __shared__ i32 group_weights[2 * SPLIT_CLASSES];
    const Tile tile = tile_of(plan, level, blockIdx.x);
    const Split split = tile.state->split;
    if (split.column == NO_COLUMN) settle(chunk, tile.task.side, tile.start, tile.size);
    if (split.column < 0) return;
    const Sample* samples = samples_of(chunk, tile.task.side, tile.start);
    Sample* moved = samples_of(chunk, 1 - tile.task.side, tile.task.start);
    const bool classifies = plan.n_classes[tile.task.forest] > 0;
    group_weights[lane_index()] = group_weights[SPLIT_CLASSES + lane_index()] = 0;
    __syncwarp();
    Share lefts = {}, rights = {};
    for (i32 first = 0; first < tile.size; first += HELD * WARP) {
        const i32 size = min(HELD * WARP, tile.size - first);
        Sample held[HELD] = {};
        i32 bins[HELD] = {};
        u32 sides = 0;
#pragma unroll
        for (i32 j = 0; j < HELD; j++)
            if (j * WARP + lane_index() < size) held[j] = samples[first + j * WARP + lane_index()];
#pragma unroll
        for (i32 j = 0; j < HELD; j++)
            if (j * WARP + lane_index() < size) bins[j] = bin_of(plan, held[j].row, split.column);
#pragma unroll
        for (i32 j = 0; j < HELD; j++)
            if (j * WARP + lane_index() < size && goes_left(split.rule, tile.state->subset, bins[j]))
                sides |= 1u << j;
        const i32 n_left = warp_sum(__popc(sides));
        i32 start = 0;
        if (lane_index() < 2)
            start = atomicAdd(&tile.state->sides[lane_index()].size,
                              lane_index() ? size - n_left : n_left);
        i32 left = from_lane(start, 0), right = tile.task.size - 1 - from_lane(start, 1);
#pragma unroll
        for (i32 j = 0; j < HELD; j++) {
            const bool is_left = sides >> j & 1, is_held = j * WARP + lane_index() < size;
            const u32 ballot = __ballot_sync(ALL_LANES, is_left);
            const i32 rank = rank_in(ballot);
            if (is_held) moved[is_left ? left + rank : right - (lane_index() - rank)] = held[j];
            left += __popc(ballot), right -= WARP - __popc(ballot);
            lefts.add(held[j], is_left);
            rights.add(held[j], is_held && !is_left);
            if (is_held && classifies)
                atomicAdd(&group_weights[!is_left * SPLIT_CLASSES + group_of(held[j])],
                          held[j].weight);
        }
    }
    __syncwarp();
    lefts.publish(tile.state->sides[0], group_weights, classifies);
    rights.publish(tile.state->sides[1], group_weights + SPLIT_CLASSES, classifies);
}

// A block for each large node. `states` are those of the next level.
extern "C" __global__ void enqueue_children(Plan plan, Chunk chunk, Level level, Queue queue,
                                            i32* states) {
    Task task = ((const Task*)level.large)[blockIdx.x];
    const State& state = ((const State*)level.states)[blockIdx.x];
    const auto pass_on = [&](const Task& next, const Summary& summary, const i32* group_weights) {
        const i32 node = enqueue(plan, queue, next);
        if (node < 0) return;
        ((State*)states)[node].group_weights[lane_index()] = group_weights[lane_index()];
        if (lane_index() == 0) ((State*)states)[node].summary = summary;
    };
    if (state.split.column == NO_COLUMN) {
        record_leaf(chunk, task);
    } else if (state.split.column == TRY_AGAIN) {
        task.attempt = state.split.rule;
        pass_on(task, state.summary, state.group_weights);
    } else {
        const i32 n_left = state.sides[0].size;
        record_split(chunk, task, state.split, state.subset, n_left);
        for (i32 k = 0; k < 2; k++) {
            const Side& side = state.sides[k];
            const bool varies = (side.set[0] & side.clear[0]) | (side.set[1] & side.clear[1]);
            pass_on(child_of(task, n_left, k), {side.target_sum, side.weight, varies},
                    side.group_weights);
        }
    }
}

// From here on a thread takes a position. `slot_ends` is the running count of `starts_leaf`.

extern "C" __global__ void pack_nodes(Chunk chunk, const i32* __restrict__ slot_ends,
                                      const i32* __restrict__ tree_starts, i32 n_trees,
                                      i32* __restrict__ nodes, u32* __restrict__ subsets) {
    for (i64 position = thread_index(); position < chunk.n_positions; position += thread_count()) {
        if (!chunk.starts_leaf[position]) continue;
        const i32 tree_start = tree_starts[run_of(tree_starts, n_trees, position)];
        const auto relink = [&](i32 link) {
            const i32 slot = slot_ends[link < 0 ? ~link : link] - slot_ends[tree_start];
            return link < 0 ? ~slot : slot;
        };
        const Node* grown = (const Node*)chunk.nodes + position;
        const i32 right = relink(grown->right);
        Node node = {0, ALWAYS_LEFT, right, right};
        if (position > tree_start) node = {grown->column, grown->rule, relink(grown->left), right};
        const i64 slot = slot_ends[position] - 1;
        ((Node*)nodes)[slot] = node;
        for (i32 word = 0; chunk.subsets && word < SUBSET_WORDS; word++)
            subsets[slot * SUBSET_WORDS + word] =
                node.rule == SUBSET_RULE ? chunk.subsets[position * SUBSET_WORDS + word] : 0;
    }
}

// Adds each sample's weight to its leaf, and its weighted target too if there are `target_sums`.
extern "C" __global__ void weigh_leaves(Chunk chunk, const i32* __restrict__ slot_ends,
                                        i32* leaf_weights, i64* target_sums) {
    for (i64 position = thread_index(); position < chunk.n_positions; position += thread_count()) {
        const Sample sample = *samples_of(chunk, 0, position);
        const i32 slot = slot_ends[position] - 1;
        atomicAdd(&leaf_weights[slot], sample.weight);
        if (target_sums) atomic_add(&target_sums[slot], sample.weight * sample.target);
    }
}

// Keys that sort samples by leaf, then by class or by row.
extern "C" __global__ void key_entries(Chunk chunk, const i32* __restrict__ slot_ends,
                                       bool by_class, i64* __restrict__ keys,
                                       i32* __restrict__ weights) {
    for (i64 position = thread_index(); position < chunk.n_positions; position += thread_count()) {
        const Sample sample = *samples_of(chunk, 0, position);
        const i64 label = by_class ? sample.target >> CLASS_SHIFT : sample.row;
        keys[position] = (i64)(slot_ends[position] - 1) << 32 | label;
        weights[position] = sample.weight;
    }
}

extern "C" __global__ void average_leaves(const i64* __restrict__ target_sums,
                                          const i32* __restrict__ leaf_weights, double unit,
                                          i64 n_slots, float* __restrict__ means) {
    for (i64 slot = thread_index(); slot < n_slots; slot += thread_count())
        means[slot] = (float)((double)target_sums[slot] / leaf_weights[slot] / unit);
}

// Among sorted keys, each run of equal ones is an entry. A tree that drew no row has no entry.
extern "C" __global__ void mark_entry_ends(const i64* __restrict__ keys,
                                           const i32* __restrict__ weights, i64 n_keys,
                                           bool* __restrict__ ends_entry) {
    for (i64 at = thread_index(); at < n_keys; at += thread_count())
        ends_entry[at] = weights[at] > 0 && (at + 1 == n_keys || keys[at] != keys[at + 1]);
}

// `running_weights` is the cumulative sum of the samples' weights. `n_entries` starts at zero.
extern "C" __global__ void write_entries(const i64* __restrict__ keys,
                                         const i64* __restrict__ running_weights,
                                         const i64* __restrict__ ends, i64 n_ends,
                                         const i32* __restrict__ leaf_weights,
                                         float* __restrict__ shares, i32* __restrict__ labels,
                                         i32* n_entries) {
    for (i64 entry = thread_index(); entry < n_ends; entry += thread_count()) {
        const i64 key = keys[ends[entry]], slot = key >> 32;
        const i64 before = entry ? running_weights[ends[entry - 1]] : 0;
        shares[entry] = (float)((double)(running_weights[ends[entry]] - before) / leaf_weights[slot]);
        labels[entry] = (i32)key;
        atomicAdd(&n_entries[slot], 1);
    }
}
