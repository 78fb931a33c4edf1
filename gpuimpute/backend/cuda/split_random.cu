// The random splitter, as cpu/split_random.py defines it.
//
// A lane takes a column and the warp walks the samples together, so the lanes read one row's bins
// in one transaction and need no atomics. Columns that are not candidates are looked at in a
// second attempt, and only if no candidate is valid.
#include "growth.cuh"

// A large node's tallies are planes of one word a place: 255 - lowest bin, highest bin, and then
// what goes left. That is the weight of each group, or the weight and two words of target sum.
constexpr i32 RANGE_PLANES = 2;

struct Candidate {
    i32 place;  // -1 for a lane with no column
    i32 column, rule;
    u32 draw;
};

struct Choice {
    double score;
    i64 rank;  // ticket, then place: the lower wins a tie
    Split split;
};

__device__ inline u32 ticket_of(u32 draw) { return mix(draw) >> 16; }

// Deals the attempt's next 32 columns to the lanes, from place `cursor` on. Rules lack their cut.
__device__ inline Candidate deal(const Plan& plan, const View& node, i32 attempt, i32& cursor) {
    __shared__ i32 places[WARP];
    const i32 n_columns = plan.n_columns[node.forest];
    const i64 ticket_limit = plan.max_features[node.forest] * 65536LL / n_columns;
    i32 n_dealt = 0;
    __syncwarp();
    for (; cursor < n_columns && n_dealt < WARP; cursor += WARP) {
        const i32 place = cursor + lane_index();
        const bool is_candidate = ticket_of(derive(node.key, FIRST_DRAW + place)) < ticket_limit;
        const bool is_due = place < n_columns && is_candidate == (attempt == 0);
        const u32 due = __ballot_sync(ALL_LANES, is_due);
        if (is_due && n_dealt + rank_in(due) < WARP) places[n_dealt + rank_in(due)] = place;
        n_dealt += __popc(due);
    }
    __syncwarp();
    if (n_dealt > WARP) cursor = places[WARP - 1] + 1;
    if (lane_index() >= n_dealt) return {-1, 0, 0, 0};
    const i32 place = places[lane_index()], column = column_at(plan, node.forest, place);
    const u32 draw = derive(node.key, FIRST_DRAW + place);
    const i32 shuffle = plan.unordered[column] ? (draw & 0xFFFF) | 1 : 1;
    return {place, column, shuffle << 8, draw};
}

// Calls visit(sample, shuffled bin) for each sample. Reading several ahead hides the latency.
template <class Visit>
__device__ inline void walk(const Plan& plan, const View& node, const Candidate& mine,
                            Visit visit) {
    constexpr i32 AHEAD = 4;
    __shared__ Sample staged[WARP];
    for (i32 first = 0; first < node.size; first += WARP) {
        const i32 n_staged = min(WARP, node.size - first);
        __syncwarp();
        staged[lane_index()] = node.samples[first + min(lane_index(), n_staged - 1)];
        __syncwarp();
        for (i32 i = 0; mine.place >= 0 && i < n_staged; i += AHEAD) {
            i32 bins[AHEAD];
#pragma unroll
            for (i32 j = 0; j < AHEAD; j++) bins[j] = bin_of(plan, staged[i + j].row, mine.column);
#pragma unroll
            for (i32 j = 0; j < AHEAD; j++)
                if (i + j < n_staged) visit(staged[i + j], shuffled(mine.rule, bins[j]));
        }
    }
}

struct Range {
    i32 low, high;
};

__device__ inline Range find_range(const Plan& plan, const View& node, const Candidate& mine) {
    Range range = {N_BINS - 1, 0};
    walk(plan, node, mine,
         [&](const Sample&, i32 bin) { range = {min(range.low, bin), max(range.high, bin)}; });
    return range;
}

__device__ inline void draw_cut(Candidate& mine, Range range) {
    mine.rule |= range.low + ((mine.draw >> 16) * (range.high - range.low) >> 16);
}

// Tallies what goes left. Plane k of this lane is left[k * WARP], which keeps banks apart.
__device__ inline void count_left(const Plan& plan, const View& node, const Candidate& mine,
                                  u32* left) {
    const i32 cut = mine.rule & 255;
    if (node.groups) {
        for (u32 rest = node.groups; rest; rest &= rest - 1) left[lowest_bit(rest) * WARP] = 0;
        walk(plan, node, mine, [&](const Sample& sample, i32 bin) {
            if (bin <= cut) left[group_of(sample) * WARP] += sample.weight;
        });
        return;
    }
    i32 weight = 0;
    i64 target_sum = 0;
    walk(plan, node, mine, [&](const Sample& sample, i32 bin) {
        const i32 counted = bin <= cut ? sample.weight : 0;
        weight += counted;
        target_sum += counted * sample.target;
    });
    left[0] = weight;
    left[WARP] = (u32)target_sum;
    left[2 * WARP] = (u32)(target_sum >> 32);
}

// Keeps this lane's best column so far. Plane k of its tallies is left[k * stride].
__device__ inline void consider(const Plan& plan, const View& node, i32 attempt,
                                const Candidate& mine, const u32* left, i64 stride, Choice& best) {
    i32 on_left = node.groups ? 0 : left[0];
    double left_squares = 0.0, right_squares = 0.0;
    for (u32 rest = node.groups; rest; rest &= rest - 1) {
        const i32 group = lowest_bit(rest), count = left[group * stride];
        const double in_left = count, in_right = node.group_weights[group] - count;
        on_left += count;
        left_squares += in_left * in_left;
        right_squares += in_right * in_right;
    }
    const i32 on_right = node.weight - on_left;
    if (min(on_left, on_right) < plan.min_leaf[node.forest]) return;
    const double score =
        attempt > 0   ? 0.0
        : node.groups ? left_squares / on_left + right_squares / on_right
                      : variance_gain(node, on_left, join_wide(left[stride], left[2 * stride]));
    const i64 rank = (i64)ticket_of(mine.draw) << 32 | mine.place;
    if (score > best.score || (score == best.score && rank < best.rank))
        best = {score, rank, {mine.column, mine.rule}};
}

__device__ inline Choice no_choice() { return {-1.0, 0, {NO_COLUMN, 0}}; }

__device__ inline Split best_of_lanes(const Choice& mine) {
    const bool is_top = mine.score == warp_max(mine.score);
    u32 winners = __ballot_sync(ALL_LANES, is_top);
    if (__popc(winners) > 1) {
        const i64 rank = is_top ? mine.rank : 1LL << 62;
        const i64 lowest = warp_min(rank);
        winners = __ballot_sync(ALL_LANES, rank == lowest);
    }
    const i32 lane = lowest_bit(winners);
    const i32 column = from_lane(mine.split.column, lane);
    return {column, from_lane(mine.split.rule, lane)};
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    finish_random(Plan plan, Chunk chunk, const i32* small) {
    extern __shared__ u32 planes[];
    const Task task = ((const Task*)small)[blockIdx.x];
    finish_subtree(plan, chunk, task, nullptr, [&](const View& node) {
        Split split = {NO_COLUMN, 0};
        for (i32 attempt = 0; attempt < 2 && split.column == NO_COLUMN; attempt++) {
            Choice best = no_choice();
            for (i32 cursor = 0; cursor < plan.n_columns[node.forest];) {
                Candidate mine = deal(plan, node, attempt, cursor);
                draw_cut(mine, find_range(plan, node, mine));
                u32* left = planes + lane_index();
                count_left(plan, node, mine, left);
                if (mine.place >= 0) consider(plan, node, attempt, mine, left, WARP, best);
            }
            split = best_of_lanes(best);
        }
        return split;
    });
}

__device__ inline Range tallied_range(const Plan& plan, const u32* tallies) {
    return {N_BINS - 1 - (i32)tallies[0], (i32)tallies[plan.column_stride]};
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    range_tiles(Plan plan, Chunk chunk, Level level) {
    const Tile tile = tile_of(plan, level, blockIdx.x);
    if (!needs_tally(plan, level, tile)) return;
    const View node = view_of(chunk, tile);
    for (i32 cursor = 0; cursor < plan.n_columns[node.forest];) {
        const Candidate mine = deal(plan, node, tile.task.attempt, cursor);
        const Range range = find_range(plan, node, mine);
        if (mine.place < 0) continue;
        u32* tallies = tallies_of(level, tile.node) + mine.place;
        atomicMax(&tallies[0], (u32)(N_BINS - 1 - range.low));
        atomicMax(&tallies[plan.column_stride], (u32)range.high);
    }
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    count_tiles(Plan plan, Chunk chunk, Level level) {
    extern __shared__ u32 planes[];
    const Tile tile = tile_of(plan, level, blockIdx.x);
    if (!needs_tally(plan, level, tile)) return;
    const View node = view_of(chunk, tile);
    const i64 stride = plan.column_stride;
    u32* left = planes + lane_index();
    for (i32 cursor = 0; cursor < plan.n_columns[node.forest];) {
        Candidate mine = deal(plan, node, tile.task.attempt, cursor);
        u32* tallies = tallies_of(level, tile.node) + mine.place;
        if (mine.place >= 0) draw_cut(mine, tallied_range(plan, tallies));
        count_left(plan, node, mine, left);
        if (mine.place < 0) continue;
        tallies += RANGE_PLANES * stride;
        for (u32 rest = node.groups ? node.groups : 1; rest; rest &= rest - 1)
            atomicAdd(&tallies[lowest_bit(rest) * stride], left[lowest_bit(rest) * WARP]);
        if (!node.groups)
            add_wide(&tallies[stride], &tallies[2 * stride], join_wide(left[WARP], left[2 * WARP]));
    }
}

// A block for each large node.
extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    choose_random(Plan plan, Chunk chunk, Level level) {
    const i32 number = level.first + blockIdx.x;
    const Task task = ((const Task*)level.large)[number];
    State& state = ((State*)level.states)[number];
    Split split = {NO_COLUMN, 0};
    if (may_split(plan, task, state.summary)) {
        const View node = view_of(chunk, task, state.summary, state.group_weights);
        Choice best = no_choice();
        for (i32 cursor = 0; cursor < plan.n_columns[node.forest];) {
            Candidate mine = deal(plan, node, task.attempt, cursor);
            if (mine.place < 0) continue;
            const u32* tallies = tallies_of(level, number) + mine.place;
            draw_cut(mine, tallied_range(plan, tallies));
            const u32* left = tallies + RANGE_PLANES * plan.column_stride;
            consider(plan, node, task.attempt, mine, left, plan.column_stride, best);
        }
        split = best_of_lanes(best);
        if (split.column == NO_COLUMN && task.attempt == 0) split.column = TRY_AGAIN;
    }
    if (lane_index() == 0) state.split = split;
}
