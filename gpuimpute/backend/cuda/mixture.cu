// Condition a mixture on each row's observed cells. cpu/mixture.py explains the algebra, and every
// operation here is in the same order as there.
//
// A block holds one component's precision in shared memory, and its warps take rows in turn. A lane
// keeps two columns of each vector in registers. A second kernel then weighs the components.
#include "lanes.cuh"

constexpr i32 COMPONENT_LANES = 16;
constexpr i32 MIXTURE_WARPS = 4;
constexpr double NO_COMPONENT = -1e30;

struct Mixture {
    const double* means;
    const double* precisions;
    const double* log_weights;
    double freedom;
    double temper;
    i32 n_blocks;
    i32 d;
};

// What each component in use says of each cell: (n_rows, n_used, d).
struct Opinions {
    double* answers;
    double* evidence;
    i64 n_rows;
    i32 n_used;
};

// A vector of length d. A lane past its end repeats the last column.
struct Vector {
    double at[2];
    __device__ double operator[](i32 j) const {
        return from_lane(j < WARP ? at[0] : at[1], j % WARP);
    }
};

#define EACH_COLUMN(d)          \
    _Pragma("unroll") for (i32 h = 0, j = min(lane_index(), d - 1); h < 2; \
                           h++, j = min(lane_index() + WARP, d - 1))

// A warp's eliminated rows, each followed by 1 / its pivot. The first `n_near` are in shared memory.
struct Eliminated {
    double *near, *far;
    i32 n_near, d;
    __device__ double* operator[](i32 a) const {
        return a < n_near ? near + a * (d + 1) : far + (a - n_near) * (d + 1);
    }
};

struct Conditioned {
    Vector deviations, residuals, diagonal;
    double log_weight;
};

__device__ inline double rough_log(double positive) {
    const i64 bits = __double_as_longlong(positive);
    const double mantissa = __longlong_as_double((bits & 0xFFFFFFFFFFFFF) | 0x3FF0000000000000);
    const double ratio = (mantissa - 1.0) / (mantissa + 1.0), square = ratio * ratio;
    const double exponent = (i32)((u64)bits >> 52) - 1023;
    return exponent * 0.6931471805599453 + ((square * 0.4 + 2.0 / 3) * square + 2.0) * ratio;
}

__device__ inline double rough_exp(double negative) {
    double power = negative > -30.0 ? negative * (1.0 / 256) + 1.0 : 0.0;
    for (i32 i = 0; i < 8; i++) power *= power;
    return power;
}

__device__ inline double log_tail(const Mixture& mixture, double distance, i32 n_observed) {
    const double scaled = (distance > 0.0 ? distance : 0.0) * (1 / mixture.freedom);
    return rough_log(scaled + 1.0) * (mixture.freedom + n_observed);
}

__device__ inline i32 first_of(u64 columns) { return __ffsll(columns) - 1; }

// Eliminates the gaps, one bit each, from the precision, whose rows are d | 1 apart to keep banks
// apart. The log weight gains the observed cells' determinant, and each gap its expected deviation.
__device__ inline void eliminate(const double* precision, u64 gaps, const Eliminated& eliminated,
                                 Conditioned& row) {
    const i32 d = eliminated.d, stride = d | 1;
    for (i32 k = 0; k < d; k++) {
        const double factor = -row.deviations[k];
        EACH_COLUMN(d) row.residuals.at[h] -= factor * precision[j * stride + k];
    }
    EACH_COLUMN(d) row.diagonal.at[h] = precision[j * stride + j];
    i32 a = 0;
    for (u64 rest = gaps; rest; rest &= rest - 1, a++) {
        const i32 gap = first_of(rest);
        Vector entries;
        EACH_COLUMN(d) entries.at[h] = precision[gap * stride + j];
        for (i32 c = 0; c < a; c++) {
            const double* earlier = eliminated[c];
            const double factor = earlier[gap] * earlier[d];
            EACH_COLUMN(d) entries.at[h] -= factor * earlier[j];
        }
        const double pivot = entries[gap], inverse = 1.0 / pivot;
        const double step = row.residuals[gap] * inverse;
        row.log_weight -= rough_log(pivot);
        double* own = eliminated[a];
        if (lane_index() == 0) own[d] = inverse;
        EACH_COLUMN(d) {
            if (j == lane_index() + h * WARP) own[j] = entries.at[h];
            if (j == gap) row.deviations.at[h] = step;
            row.residuals.at[h] -= step * entries.at[h];
            row.diagonal.at[h] -= inverse * (entries.at[h] * entries.at[h]);
        }
        __syncwarp();
    }
    for (u64 solved = 0; a-- > 0;) {
        const i32 gap = 63 - __clzll(gaps & ~solved);
        const double* own = eliminated[a];
        double later = 0.0;
        for (u64 rest = solved; rest; rest &= rest - 1)
            later -= own[first_of(rest)] * row.deviations[first_of(rest)];
        later *= own[d];
        EACH_COLUMN(d) if (j == gap) row.deviations.at[h] = later - row.deviations.at[h];
        solved |= 1ULL << gap;
    }
    __syncwarp();
}

// `used` lists the components in use, and the grid is a multiple of their number.
extern "C" __global__ void __launch_bounds__(MIXTURE_WARPS* WARP, 4)
    condition_rows(Mixture mixture, const i32* __restrict__ used,
                   const double* __restrict__ scores, i32 n_near, double* far, Opinions opinions) {
    extern __shared__ double memory[];
    const i32 d = mixture.d, place = blockIdx.x % opinions.n_used, component = used[place];
    const i32 block = component / COMPONENT_LANES, lane = component % COMPONENT_LANES;
    for (i32 k = threadIdx.x; k < d * d; k += blockDim.x)
        memory[k / d * (d | 1) + k % d] =
            mixture.precisions[((i64)block * d * d + k) * COMPONENT_LANES + lane];
    __syncthreads();
    Vector means;
    EACH_COLUMN(d) means.at[h] = mixture.means[(block * d + j) * COMPONENT_LANES + lane];
    const double prior = mixture.log_weights[component];
    const Eliminated eliminated = {memory + d * (d | 1) + warp_in_block() * n_near * (d + 1),
                                   far + warp_index() * (d - n_near) * (d + 1), n_near, d};

    const i64 first = (i64)(blockIdx.x / opinions.n_used) * MIXTURE_WARPS + warp_in_block();
    for (i64 i = first; i < opinions.n_rows; i += gridDim.x / opinions.n_used * MIXTURE_WARPS) {
        Conditioned row = {{}, {}, {}, prior};
        Vector values, products;
        u64 gaps = 0;
        EACH_COLUMN(d) {
            const bool lacks = is_gap(values.at[h] = scores[i * d + j]);
            gaps |= (u64)__ballot_sync(ALL_LANES, lacks && j == lane_index() + h * WARP) << h * WARP;
            row.deviations.at[h] = lacks ? 0.0 : values.at[h] - means.at[h];
        }
        eliminate(memory, gaps, eliminated, row);
        for (i32 h = 0; h < 2; h++) products.at[h] = row.deviations.at[h] * row.residuals.at[h];
        double distance = 0.0;
        for (i32 k = 0; k < d; k++)
            if (!(gaps >> k & 1)) distance += products[k];

        const i32 n_observed = d - __popcll(gaps);
        const double whole_row = row.log_weight - log_tail(mixture, distance, n_observed);
        EACH_COLUMN(d) {
            if (j != lane_index() + h * WARP) continue;
            double expected = means.at[h] + row.deviations.at[h], evidence = whole_row;
            if (!(gaps >> j & 1)) {
                const double residual = row.residuals.at[h], miss = residual / row.diagonal.at[h];
                expected = values.at[h] - miss;
                evidence = row.log_weight - rough_log(row.diagonal.at[h]) -
                           log_tail(mixture, distance - residual * miss, n_observed - 1);
            }
            opinions.answers[(i * opinions.n_used + place) * d + j] = expected;
            opinions.evidence[(i * opinions.n_used + place) * d + j] = evidence;
        }
    }
}

// In the order in which the CPU adds up its vector's lanes.
__device__ inline double total(const double* v) {
    static_assert(COMPONENT_LANES == 16, "the sum is written out");
    const auto four = [&](i32 k) { return (v[k] + v[k + 8]) + (v[k + 4] + v[k + 12]); };
    return (four(0) + four(2)) + (four(1) + four(3));
}

// A thread takes a cell. `places` is the inverse of `used`, with -1 for a component not in use.
extern "C" __global__ void __launch_bounds__(BLOCK, 2)
    weigh_components(Mixture mixture, const i32* __restrict__ places, Opinions opinions,
                     double* __restrict__ result) {
    const i32 d = mixture.d;
    for (i64 cell = thread_index(); cell < opinions.n_rows * d; cell += thread_count()) {
        const i64 first = cell / d * opinions.n_used * d + cell % d;
        const double *answers = opinions.answers + first, *evidence = opinions.evidence + first;
        double most = NO_COMPONENT, weights[COMPONENT_LANES] = {}, sums[COMPONENT_LANES] = {};
        for (i32 place = 0; place < opinions.n_used; place++) most = max(most, evidence[place * d]);
        for (i32 block = 0; block < mixture.n_blocks; block++) {
#pragma unroll
            for (i32 lane = 0; lane < COMPONENT_LANES; lane++) {
                const i32 place = places[block * COMPONENT_LANES + lane];
                if (place < 0) continue;
                const double weight =
                    rough_exp((evidence[place * d] - most) * (mixture.temper / 2));
                weights[lane] += weight;
                sums[lane] += weight * answers[place * d];
            }
        }
        result[cell] = total(sums) / total(weights);
    }
}
