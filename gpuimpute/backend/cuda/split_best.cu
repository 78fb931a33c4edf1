// The best splitter, as cpu/split_best.py defines it.
//
// A warp tallies one column at a time in shared memory, a lane to a sample, and then scores the
// occupied bins, a lane to a cut. Only occupied bins are read and cleared, so a small node is
// cheap.
#include "samples.cuh"

// A histogram is planes of N_BINS words: the weight of each group, or for a numeric target the
// weight and two words of target sum. `cells` and `occupied` are zero between columns.
struct Scratch {
    double* ranks;  // only if some column is unordered
    u32* cells;
    u32* picked;  // a bit for each place in the forest's list of columns
    u32* occupied;
    u32* subset;
    u8* order;  // the occupied bins, in the order in which they are cut
};

struct Choice {
    double score;
    Split split;
};

__device__ inline Choice no_choice() { return {-infinity(), {NO_COLUMN, 0}}; }

__device__ inline Scratch make_scratch(const Plan& plan, const Chunk& chunk) {
    extern __shared__ double memory[];
    __shared__ u32 occupied[SUBSET_WORDS];
    __shared__ u32 subset[SUBSET_WORDS];
    __shared__ u8 order[2 * N_BINS];
    u32* cells = (u32*)(memory + (chunk.subsets ? N_BINS : 0));
    for (i32 i = lane_index(); i < plan.n_planes * N_BINS; i += WARP) cells[i] = 0;
    if (lane_index() < SUBSET_WORDS) occupied[lane_index()] = 0;
    __syncwarp();
    return {memory, cells, cells + plan.n_planes * N_BINS, occupied, subset, order};
}

// The column of a draw. A node's draws must be taken in order, from 0.
__device__ inline i32 pick(const Plan& plan, const View& node, i32 draw, const Scratch& scratch) {
    const i32 n_columns = plan.n_columns[node.forest];
    if (draw == 0) {
        for (i32 word = lane_index(); word * 32 < n_columns; word += WARP) scratch.picked[word] = 0;
        __syncwarp();
    }
    i32 place = (u64)derive(node.key, FIRST_DRAW + draw) * n_columns >> 32;
    while (scratch.picked[place >> 5] >> (place & 31) & 1)
        place = place + 1 < n_columns ? place + 1 : 0;
    __syncwarp();
    if (lane_index() == 0) scratch.picked[place >> 5] |= 1u << (place & 31);
    __syncwarp();
    return column_at(plan, node.forest, place);
}

__device__ inline void tally(const Plan& plan, const View& node, i32 column,
                             const Scratch& scratch) {
    const auto add = [&](const Sample& sample, i32 bin) {
        u32* cell = scratch.cells + bin + (node.groups ? group_of(sample) * N_BINS : 0);
        if (atomicAdd(cell, (u32)sample.weight) == 0)
            atomicOr(&scratch.occupied[bin >> 5], 1u << (bin & 31));
        if (!node.groups) add_wide(cell + N_BINS, cell + 2 * N_BINS, sample.weight * sample.target);
    };
    // Two samples a turn, so that a lane waits once for both of their bins.
    for (i32 i = lane_index(); i < node.size; i += 2 * WARP) {
        const bool has_second = i + WARP < node.size;
        const Sample first = node.samples[i], second = node.samples[has_second ? i + WARP : i];
        const i32 first_bin = bin_of(plan, first.row, column);
        const i32 second_bin = bin_of(plan, second.row, column);
        add(first, first_bin);
        if (has_second) add(second, second_bin);
    }
    __syncwarp();
}

// Moves the occupied bins into `order`, ascending, and returns their number.
__device__ inline i32 list_occupied(const Scratch& scratch) {
    i32 n_occupied = 0;
    for (i32 word = 0; word < SUBSET_WORDS; word++) {
        const u32 bits = scratch.occupied[word];
        if (bits >> lane_index() & 1)
            scratch.order[n_occupied + rank_in(bits)] = word * 32 + lane_index();
        n_occupied += __popc(bits);
    }
    __syncwarp();
    if (lane_index() < SUBSET_WORDS) scratch.occupied[lane_index()] = 0;
    return n_occupied;
}

// Sorts `order` by mean target, by counting for each level the levels that come before it.
__device__ inline void rank_levels(const View& node, i32 n_occupied, const Scratch& scratch) {
    i32 heaviest = 0;
    for (u32 rest = node.groups; rest; rest &= rest - 1)
        if (node.group_weights[lowest_bit(rest)] > node.group_weights[heaviest])
            heaviest = lowest_bit(rest);
    u8* unranked = scratch.order + N_BINS;
    for (i32 i = lane_index(); i < n_occupied; i += WARP) {
        const u32* cells = scratch.cells + (unranked[i] = scratch.order[i]);
        u32 weight = node.groups ? 0 : cells[0];
        for (u32 rest = node.groups; rest; rest &= rest - 1)
            weight += cells[lowest_bit(rest) * N_BINS];
        const i64 sum =
            node.groups ? cells[heaviest * N_BINS] : join_wide(cells[N_BINS], cells[2 * N_BINS]);
        scratch.ranks[i] = (double)sum / weight;
    }
    __syncwarp();
    for (i32 i = lane_index(); i < n_occupied; i += WARP) {
        const double rank = scratch.ranks[i];
        i32 before = 0;
        for (i32 j = 0; j < n_occupied; j++)
            before += scratch.ranks[j] < rank || (scratch.ranks[j] == rank && j < i);
        scratch.order[before] = unranked[i];
    }
    __syncwarp();
}

// Running sums over the bins, which come in rounds of one to a lane.
struct Running {
    i32 n_bins;
    i64 carried;  // lane k holds the sum of plane k over the earlier rounds

    template <class T>
    __device__ T add(i32 plane, T value) {
        value = warp_scan(value, min(WARP, n_bins));
        if (n_bins <= WARP) return value;
        value += from_lane((T)carried, plane);
        const T total = from_lane(value, WARP - 1);
        if (lane_index() == plane) carried = total;
        return value;
    }
};

struct Cut {
    double score;
    i32 n_bins, on_left;
};

// Empties the histogram, and returns the best of the cuts that this lane scored.
__device__ inline Cut score_cuts(const Plan& plan, const View& node, i32 n_occupied,
                                 const Scratch& scratch) {
    Cut best = {-infinity(), 0, 0};
    Running running = {n_occupied, 0};
    for (i32 first = 0; first < n_occupied; first += WARP) {
        const bool has_bin = first + lane_index() < n_occupied;
        u32* cells = scratch.cells + (has_bin ? scratch.order[first + lane_index()] : 0);
        const auto take = [&](i32 plane) {
            if (!has_bin) return 0u;
            const u32 value = cells[plane * N_BINS];
            cells[plane * N_BINS] = 0;
            return value;
        };

        i32 on_left = 0;
        i64 left_sum = 0, left_purity = 0, right_purity = 0;
        if (!node.groups) {
            on_left = running.add(0, take(0));
            left_sum = running.add(1, join_wide(take(1), take(2)));
        }
        for (u32 rest = node.groups; rest; rest &= rest - 1) {
            const i32 group = lowest_bit(rest), in_left = running.add(group, take(group));
            const i32 in_right = node.group_weights[group] - in_left;
            on_left += in_left;
            if (plan.entropies) {
                left_purity += plan.entropies[in_left] + plan.entropies[in_right];
            } else {
                left_purity += (i64)in_left * in_left;
                right_purity += (i64)in_right * in_right;
            }
        }
        const i32 on_right = node.weight - on_left;
        if (!has_bin || min(on_left, on_right) < plan.min_leaf[node.forest]) continue;
        double score;
        if (!node.groups) score = variance_gain(node, on_left, left_sum);
        else if (plan.entropies)
            score = left_purity - plan.entropies[on_left] - plan.entropies[on_right];
        else score = (double)left_purity / on_left + (double)right_purity / on_right;
        if (score > best.score) best = {score, first + lane_index() + 1, on_left};
    }
    return best;
}

// Scores the column whose histogram is in `scratch`, and keeps it if it beats `best`.
__device__ inline void consider(const Plan& plan, const View& node, i32 column,
                                const Scratch& scratch, Choice& best) {
    const i32 n_occupied = list_occupied(scratch);
    const bool unordered = plan.unordered[column];
    if (unordered) rank_levels(node, n_occupied, scratch);
    const Cut mine = score_cuts(plan, node, n_occupied, scratch);
    if (__any_sync(ALL_LANES, mine.score > best.score)) {
        const double score = warp_max(mine.score);
        const i32 n_bins = warp_min(mine.score == score ? mine.n_bins : N_BINS);
        const i32 threshold = (scratch.order[n_bins - 1] + scratch.order[n_bins] - 1) >> 1;
        best = {score, {column, unordered ? SUBSET_RULE : threshold | 1 << 8}};
        if (unordered) {
            const i32 on_left = from_lane(mine.on_left, (n_bins - 1) % WARP);
            const bool absent_go_left = on_left >= node.weight - on_left;
            if (lane_index() < SUBSET_WORDS)
                scratch.subset[lane_index()] = absent_go_left ? ~0u : 0u;
            __syncwarp();
            for (i32 i = lane_index(); i < n_occupied; i += WARP) {
                const i32 bin = scratch.order[i];
                if (i < n_bins) atomicOr(&scratch.subset[bin >> 5], 1u << (bin & 31));
                else atomicAnd(&scratch.subset[bin >> 5], ~(1u << (bin & 31)));
            }
        }
    }
    __syncwarp();
}

__device__ inline bool keeps_drawing(const Plan& plan, const View& node, i32 draw,
                                     const Choice& best) {
    return draw < plan.n_columns[node.forest] &&
           (draw < plan.max_features[node.forest] || best.split.column == NO_COLUMN);
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    finish_best(Plan plan, Chunk chunk, const i32* small) {
    const Scratch scratch = make_scratch(plan, chunk);
    const Task task = ((const Task*)small)[blockIdx.x];
    finish_subtree(plan, chunk, task, scratch.subset, [&](const View& node) {
        Choice best = no_choice();
        for (i32 draw = 0; keeps_drawing(plan, node, draw, best); draw++) {
            const i32 column = pick(plan, node, draw, scratch);
            tally(plan, node, column, scratch);
            consider(plan, node, column, scratch, best);
        }
        return best.split;
    });
}

// A large node's first attempt takes `max_features` draws, and each later one as many as its
// tallies have histograms for.
struct Draws {
    i32 first, end;
};

__device__ inline Draws draws_of(const Plan& plan, const Level& level, const Task& task) {
    const i32 room = level.tally_words / (plan.n_planes * N_BINS);
    const i32 end = plan.max_features[task.forest] + task.attempt * room;
    return {task.attempt ? end - room : 0, min(end, plan.n_columns[task.forest])};
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    tally_tiles(Plan plan, Chunk chunk, Level level) {
    const Tile tile = tile_of(plan, level, blockIdx.x);
    if (!needs_tally(plan, level, tile)) return;
    const Scratch scratch = make_scratch(plan, chunk);
    const View node = view_of(chunk, tile);
    const Draws draws = draws_of(plan, level, tile.task);
    u32* histogram = tallies_of(level, tile.node);
    for (i32 draw = 0; draw < draws.end; draw++) {
        const i32 column = pick(plan, node, draw, scratch);
        if (draw < draws.first) continue;
        tally(plan, node, column, scratch);
        const i32 n_occupied = list_occupied(scratch);
        for (i32 i = lane_index(); i < n_occupied; i += WARP) {
            u32* cells = scratch.cells + scratch.order[i];
            u32* totals = histogram + scratch.order[i];
            for (u32 rest = node.groups ? node.groups : 1; rest; rest &= rest - 1) {
                const i32 cell = lowest_bit(rest) * N_BINS;
                if (cells[cell]) atomicAdd(&totals[cell], cells[cell]);
                cells[cell] = 0;
            }
            if (node.groups) continue;
            add_wide(totals + N_BINS, totals + 2 * N_BINS,
                     join_wide(cells[N_BINS], cells[2 * N_BINS]));
            cells[N_BINS] = cells[2 * N_BINS] = 0;
        }
        histogram += plan.n_planes * N_BINS;
    }
}

// A block for each large node.
extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    choose_best(Plan plan, Chunk chunk, Level level) {
    const i32 number = level.first + blockIdx.x;
    const Task task = ((const Task*)level.large)[number];
    State& state = ((State*)level.states)[number];
    Choice best = no_choice();
    if (may_split(plan, task, state.summary)) {
        const Scratch scratch = make_scratch(plan, chunk);
        const View node = view_of(chunk, task, state.summary, state.group_weights);
        const Draws draws = draws_of(plan, level, task);
        const u32* histogram = tallies_of(level, number);
        for (i32 draw = 0; draw < draws.end; draw++) {
            const i32 column = pick(plan, node, draw, scratch);
            if (draw < draws.first) continue;
            if (!keeps_drawing(plan, node, draw, best)) break;
            for (i32 word = 0; word < SUBSET_WORDS; word++) {
                u32 any = 0;
                for (i32 plane = 0; plane < plan.n_planes; plane++) {
                    const i32 cell = plane * N_BINS + word * 32 + lane_index();
                    any |= scratch.cells[cell] = histogram[cell];
                }
                const u32 bits = __ballot_sync(ALL_LANES, any != 0);
                if (lane_index() == 0) scratch.occupied[word] = bits;
            }
            __syncwarp();
            consider(plan, node, column, scratch, best);
            histogram += plan.n_planes * N_BINS;
        }
        if (best.split.rule == SUBSET_RULE && lane_index() < SUBSET_WORDS)
            state.subset[lane_index()] = scratch.subset[lane_index()];
        if (keeps_drawing(plan, node, draws.end, best)) best.split = {TRY_AGAIN, task.attempt + 1};
    }
    if (lane_index() == 0) state.split = best.split;
}
