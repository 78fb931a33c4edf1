// The random splitter, as cpu/split_random.py defines it.
//
// A warp scores up to 32 columns at once. Each column has a lane, or a team of lanes that share its
// samples when there are few columns, so that the lanes read a row's bins together and need no
// atomics.
//
// Columns are tried in attempts, by rising ticket: the candidates, then about SPARE_COLUMNS more,
// then all the rest. The first attempt with a valid column decides.
#include "samples.cuh"

constexpr i32 N_ATTEMPTS = 3;
constexpr i32 SPARE_COLUMNS = 3;

// A large node's tallies are planes of one word a place: 255 - lowest bin, highest bin, and then
// what goes left. That is the weight of each group, or the weight and two words of target sum.
constexpr i32 RANGE_PLANES = 2;

// A lane's column. Lanes that are a multiple of `width` apart form a team.
struct Candidate {
    i32 place;  // -1 for a lane with no column
    i32 column, rule;
    u32 draw;
    i32 width;
    __device__ bool leads() const { return place >= 0 && lane_index() < width; }
};

struct Choice {
    double score;
    i64 rank;  // ticket, then place: the lower wins a tie
    Split split;
};

__device__ inline u32 ticket_of(u32 draw) { return mix(draw) >> 16; }

__device__ inline i32 attempt_of(const Plan& plan, const View& node, i32 place) {
    if (place >= plan.n_columns[node.forest]) return N_ATTEMPTS;
    // ticket < max_features * 65536 / n_columns, rounded down, without the division
    const i64 ticket = ticket_of(derive(node.key, FIRST_DRAW + place));
    const i64 scaled = (ticket + 1) * plan.n_columns[node.forest];
    const i64 limit = plan.max_features[node.forest] * 65536LL;
    return (scaled > limit) + (scaled > limit + SPARE_COLUMNS * 65536);
}

// Deals the attempt's next 32 columns to the lanes, from place `cursor` on. Rules lack their cut.
// Returns false when no column is left.
__device__ inline bool deal(const Plan& plan, const View& node, i32 attempt, i32& cursor,
                            Candidate& mine) {
    __shared__ i32 places[WARP];
    const i32 n_columns = plan.n_columns[node.forest];
    if (cursor >= n_columns || attempt == N_ATTEMPTS) return false;
    i32 n_dealt = 0;
    __syncwarp();
    for (; cursor < n_columns && n_dealt < WARP; cursor += WARP) {
        const i32 place = cursor + lane_index();
        const bool is_due = attempt_of(plan, node, place) == attempt;
        const u32 due = __ballot_sync(ALL_LANES, is_due);
        if (is_due && n_dealt + rank_in(due) < WARP) places[n_dealt + rank_in(due)] = place;
        n_dealt += __popc(due);
    }
    __syncwarp();
    if (n_dealt > WARP) cursor = places[WARP - 1] + 1;

    // A team must add up its lanes, which pays only if each has a few samples.
    i32 width = 1;
    while (width < WARP && (width < n_dealt || node.size < 4 * WARP / width)) width *= 2;
    const i32 team = lane_index() & (width - 1);
    mine = {-1, 0, 0, 0, width};
    if (team < n_dealt) {
        const i32 place = places[team], column = column_at(plan, node.forest, place);
        const u32 draw = derive(node.key, FIRST_DRAW + place);
        const i32 shuffle = plan.unordered[column] ? (draw & 0xFFFF) | 1 : 1;
        mine = {place, column, shuffle << 8, draw, width};
    }
    return n_dealt > 0;
}

// Calls visit(sample, shuffled bin) for this lane's share of the samples.
template <bool ROWS_ONLY = false, class Visit>
__device__ inline void walk(const Plan& plan, const View& node, const Candidate& mine,
                            Visit visit) {
    constexpr i32 AHEAD = 4;  // bins that are loaded before the first is used
    __shared__ Sample staged[WARP];
    const i32 shift = lowest_bit(mine.width), step = WARP >> shift;
    for (i32 first = 0; first < node.size; first += WARP) {
        const i32 n_staged = min(WARP, node.size - first);
        __syncwarp();
        if (lane_index() < n_staged) {
            const Sample& sample = node.samples[first + lane_index()];
            if (ROWS_ONLY) staged[lane_index()].row = sample.row;
            else staged[lane_index()] = sample;
        }
        __syncwarp();
        for (i32 i = lane_index() >> shift; mine.place >= 0 && i < n_staged; i += AHEAD * step) {
            i32 bins[AHEAD];
#pragma unroll
            for (i32 j = 0; j < AHEAD; j++) {
                const i32 at = i + j * step;
                bins[j] = at < n_staged ? bin_of(plan, staged[at].row, mine.column) : -1;
            }
#pragma unroll
            for (i32 j = 0; j < AHEAD; j++)
                if (bins[j] >= 0) visit(staged[i + j * step], shuffled(mine.rule, bins[j]));
        }
    }
}

template <class T>
__device__ inline T team_sum(const Candidate& mine, T value) {
    for (i32 step = mine.width; step < WARP; step *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

struct Range {
    i32 low, high;
};

__device__ inline Range find_range(const Plan& plan, const View& node, const Candidate& mine) {
    Range range = {N_BINS - 1, 0};
    walk<true>(plan, node, mine, [&](const Sample&, i32 bin) {
        range = {min(range.low, bin), max(range.high, bin)};
    });
    for (i32 step = mine.width; step < WARP; step *= 2) {
        const i32 other = __shfl_xor_sync(ALL_LANES, range.high << 8 | range.low, step);
        range = {min(range.low, other & 255), max(range.high, other >> 8)};
    }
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
        for (u32 rest = node.groups; rest && mine.width < WARP; rest &= rest - 1)
            left[lowest_bit(rest) * WARP] = team_sum(mine, left[lowest_bit(rest) * WARP]);
        return;
    }
    i32 weight = 0;
    i64 target_sum = 0;
    walk(plan, node, mine, [&](const Sample& sample, i32 bin) {
        const i32 counted = bin <= cut ? sample.weight : 0;
        weight += counted;
        target_sum += counted * sample.target;
    });
    left[0] = team_sum(mine, weight);
    target_sum = team_sum(mine, target_sum);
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
    double score;
    if (attempt > 0) score = 0.0;
    else if (node.groups) score = left_squares / on_left + right_squares / on_right;
    else score = variance_gain(node, on_left, join_wide(left[stride], left[2 * stride]));
    const i64 rank = (i64)ticket_of(mine.draw) << 32 | mine.place;
    if (score > best.score || (score == best.score && rank < best.rank))
        best = {score, rank, {mine.column, mine.rule}};
}

__device__ inline Choice no_choice() { return {-1.0, 0, {NO_COLUMN, 0}}; }

__device__ inline Split best_of_lanes(const Choice& mine) {
    u32 winners = __ballot_sync(ALL_LANES, mine.split.column != NO_COLUMN);
    if (!winners) return mine.split;
    if (__popc(winners) > 1) winners = __ballot_sync(ALL_LANES, mine.score == warp_max(mine.score));
    if (__popc(winners) > 1) {
        const i64 rank = winners >> lane_index() & 1 ? mine.rank : 1LL << 62;
        winners = __ballot_sync(ALL_LANES, rank == warp_min(rank));
    }
    const i32 column = from_lane(mine.split.column, lowest_bit(winners));
    return {column, from_lane(mine.split.rule, lowest_bit(winners))};
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    finish_random(Plan plan, Chunk chunk, const i32* small) {
    extern __shared__ u32 planes[];
    const Task task = ((const Task*)small)[blockIdx.x];
    finish_subtree(plan, chunk, task, nullptr, [&](const View& node) {
        Split split = {NO_COLUMN, 0};
        for (i32 attempt = 0; attempt < N_ATTEMPTS && split.column == NO_COLUMN; attempt++) {
            Choice best = no_choice();
            Candidate mine;
            for (i32 cursor = 0; deal(plan, node, attempt, cursor, mine);) {
                draw_cut(mine, find_range(plan, node, mine));
                u32* left = planes + lane_index();
                count_left(plan, node, mine, left);
                if (mine.leads()) consider(plan, node, attempt, mine, left, WARP, best);
            }
            split = best_of_lanes(best);
        }
        return split;
    });
}

// An attempt costs a large node a whole level, so it passes over those that have no column.
__device__ inline i32 attempt_from(const Plan& plan, const View& node, i32 earliest) {
    i32 found = N_ATTEMPTS;
    for (i32 place = lane_index(); place < plan.n_columns[node.forest]; place += WARP) {
        const i32 attempt = attempt_of(plan, node, place);
        if (attempt >= earliest) found = min(found, attempt);
    }
    return warp_min(found);
}

__device__ inline Range tallied_range(const Plan& plan, const u32* tallies) {
    return {N_BINS - 1 - (i32)tallies[0], (i32)tallies[plan.column_stride]};
}

extern "C" __global__ void __launch_bounds__(WARP, WARPS_PER_SM)
    range_tiles(Plan plan, Chunk chunk, Level level) {
    const Tile tile = tile_of(plan, level, blockIdx.x);
    if (!needs_tally(plan, level, tile)) return;
    const View node = view_of(chunk, tile);
    const i32 attempt = attempt_from(plan, node, tile.task.attempt);
    Candidate mine;
    for (i32 cursor = 0; deal(plan, node, attempt, cursor, mine);) {
        const Range range = find_range(plan, node, mine);
        if (!mine.leads()) continue;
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
    const i32 attempt = attempt_from(plan, node, tile.task.attempt);
    const i64 stride = plan.column_stride;
    u32* left = planes + lane_index();
    Candidate mine;
    for (i32 cursor = 0; deal(plan, node, attempt, cursor, mine);) {
        u32* tallies = tallies_of(level, tile.node) + mine.place;
        if (mine.place >= 0) draw_cut(mine, tallied_range(plan, tallies));
        count_left(plan, node, mine, left);
        if (!mine.leads()) continue;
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
        const i32 attempt = attempt_from(plan, node, task.attempt);
        Choice best = no_choice();
        Candidate mine;
        for (i32 cursor = 0; deal(plan, node, attempt, cursor, mine);) {
            if (!mine.leads()) continue;
            const u32* tallies = tallies_of(level, number) + mine.place;
            draw_cut(mine, tallied_range(plan, tallies));
            const u32* left = tallies + RANGE_PLANES * plan.column_stride;
            consider(plan, node, attempt, mine, left, plan.column_stride, best);
        }
        split = best_of_lanes(best);
        if (split.column == NO_COLUMN && attempt_from(plan, node, attempt + 1) < N_ATTEMPTS)
            split = {TRY_AGAIN, attempt + 1};
    }
    if (lane_index() == 0) state.split = split;
}
