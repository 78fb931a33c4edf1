// Condition a mixture on each row's observed cells. cpu/mixture.py explains the algebra, and every
// operation here is in the same order as there.
//
// Half a warp takes a row, a lane to a component, so the lanes branch alike and read side by side.
#include "lanes.cuh"

constexpr i32 COMPONENT_LANES = 16;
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

// One lane's view of an array whose last axis is the components.
template <class T>
struct Strided {
    T* first;
    __device__ T& operator[](i32 place) const { return first[place * COMPONENT_LANES]; }
    __device__ Strided from(i32 place) const { return {first + place * COMPONENT_LANES}; }
};
typedef Strided<double> Vector;
typedef Strided<const double> Parameters;

// A lane's scratch is vectors of length d: these, then an answer and its evidence for each block
// of components, then the eliminated row of each gap.
constexpr i32 FIXED_VECTORS = 5;

struct Scratch {
    Vector deviations, residuals, diagonal, inverses, factors, answers, evidence, eliminated;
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

// Scratch is in global memory, and a load cannot overtake a store that might alias it. So vectors
// are worked on in strips of registers, whose loads wait together.
constexpr i32 STRIP = 5;

struct Strip {
    double at[STRIP];

    __device__ void subtract(double factor, const Strip& other) {
#pragma unroll
        for (i32 i = 0; i < STRIP; i++) at[i] -= factor * other.at[i];
    }
};

// Places `first` onwards of a vector of length d. Those past its end repeat the last.
template <class T>
__device__ inline Strip load(Strided<T> vector, i32 first, i32 d, i32 stride = 1) {
    Strip strip;
#pragma unroll
    for (i32 i = 0; i < STRIP; i++) strip.at[i] = vector[min(first + i, d - 1) * stride];
    return strip;
}

__device__ inline void store(Vector vector, i32 first, i32 d, const Strip& strip) {
#pragma unroll
    for (i32 i = 0; i < STRIP; i++)
        if (first + i < d) vector[first + i] = strip.at[i];
}

// Eliminates the gaps, one bit each, from the precision. Returns the log weight with the observed
// cells' determinant, and leaves each gap's expected deviation in `deviations`.
__device__ inline double eliminate(Parameters precision, double log_weight, i32 d, u64 gaps,
                                   const Scratch& scratch) {
    const Vector deviations = scratch.deviations, residuals = scratch.residuals;
    for (i32 j = 0; j < d; j += STRIP) {
        Strip sums = {};
#pragma unroll 2
        for (i32 k = 0; k < d; k++) sums.subtract(-deviations[k], load(precision.from(k), j, d, d));
        store(residuals, j, d, sums);
        store(scratch.diagonal, j, d, load(precision, j, d, d + 1));
    }
    i32 a = 0;
    for (u64 rest = gaps; rest; rest &= rest - 1, a++) {
        const i32 gap = first_of(rest);
        const Vector own = scratch.eliminated.from(a * d);
        for (i32 c = 0; c < a; c++)
            scratch.factors[c] = scratch.eliminated[c * d + gap] * scratch.inverses[c];
        for (i32 j = 0; j < d; j += STRIP) {
            Strip entries = load(precision.from(gap * d), j, d);
#pragma unroll 2
            for (i32 c = 0; c < a; c++)
                entries.subtract(scratch.factors[c], load(scratch.eliminated.from(c * d), j, d));
            store(own, j, d, entries);
        }
        const double inverse = 1.0 / own[gap], step = residuals[gap] * inverse;
        log_weight -= rough_log(own[gap]);
        scratch.inverses[a] = inverse;
        deviations[gap] = step;
        for (i32 j = 0; j < d; j += STRIP) {
            Strip entries = load(own, j, d), residual = load(residuals, j, d);
            Strip diagonal = load(scratch.diagonal, j, d);
            residual.subtract(step, entries);
#pragma unroll
            for (i32 i = 0; i < STRIP; i++) entries.at[i] *= entries.at[i];
            diagonal.subtract(inverse, entries);
            store(residuals, j, d, residual);
            store(scratch.diagonal, j, d, diagonal);
        }
    }
    for (u64 solved = 0; a-- > 0;) {
        const i32 gap = 63 - __clzll(gaps & ~solved);
        double later = 0.0;
        for (u64 rest = solved; rest; rest &= rest - 1)
            later -= scratch.eliminated[a * d + first_of(rest)] * deviations[first_of(rest)];
        deviations[gap] = later * scratch.inverses[a] - deviations[gap];
        solved |= 1ULL << gap;
    }
    return log_weight;
}

// Writes this lane's component's answer for each cell of the row, with its evidence.
__device__ inline void answer(const Mixture& mixture, i32 block, const double* row, u64 gaps,
                              const Scratch& scratch) {
    const i32 d = mixture.d, lane = threadIdx.x % COMPONENT_LANES, n_observed = d - __popcll(gaps);
    const Parameters means = Parameters{mixture.means + lane}.from(block * d);
    const Parameters precision = Parameters{mixture.precisions + lane}.from(block * d * d);
    const double prior = mixture.log_weights[block * COMPONENT_LANES + lane];
    if (prior == NO_COMPONENT) {  // its weight will be exactly 0
        for (i32 place = block * d; place < (block + 1) * d; place++)
            scratch.answers[place] = 0.0, scratch.evidence[place] = NO_COMPONENT;
        return;
    }
    for (i32 j = 0; j < d; j++) scratch.deviations[j] = gaps >> j & 1 ? 0.0 : row[j] - means[j];
    const double log_weight = eliminate(precision, prior, d, gaps, scratch);
    double distance = 0.0;
    for (i32 j = 0; j < d; j++)
        if (!(gaps >> j & 1)) distance += scratch.deviations[j] * scratch.residuals[j];

    const double whole_row = log_weight - log_tail(mixture, distance, n_observed);
    for (i32 j = 0; j < d; j++) {
        double expected = means[j] + scratch.deviations[j], evidence = whole_row;
        if (!(gaps >> j & 1)) {
            const double residual = scratch.residuals[j], diagonal = scratch.diagonal[j];
            const double miss = residual / diagonal;
            expected = row[j] - miss;
            evidence = log_weight - rough_log(diagonal) -
                       log_tail(mixture, distance - residual * miss, n_observed - 1);
        }
        scratch.answers[block * d + j] = expected;
        scratch.evidence[block * d + j] = evidence;
    }
}

__device__ inline double total_of_components(double value) {
    for (i32 step = COMPONENT_LANES / 2; step > 0; step /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

// `memory` holds `n_vectors` vectors for each thread.
extern "C" __global__ void __launch_bounds__(WARP, 16)
    expect_rows(Mixture mixture, const double* __restrict__ scores, i64 n_rows, double* memory,
                i64 n_vectors, double* __restrict__ result) {
    const i32 d = mixture.d, n_answers = mixture.n_blocks * d, lane = threadIdx.x % COMPONENT_LANES;
    const Vector own = {memory + (thread_index() - lane) * n_vectors * d + lane};
    const Vector answers = own.from(FIXED_VECTORS * d), evidence = answers.from(n_answers);
    const Scratch scratch = {
        own,     own.from(d), own.from(2 * d),         own.from(3 * d), own.from(4 * d),
        answers, evidence,    evidence.from(n_answers)};
    for (i64 pair = warp_index(); 2 * pair < n_rows; pair += warp_count()) {
        // A spare half repeats the last row, so that all lanes reach the shuffles.
        const i64 i = 2 * pair + lane_index() / COMPONENT_LANES;
        const double* row = scores + min(i, n_rows - 1) * d;
        u64 gaps = 0;
        for (i32 j = 0; j < d; j++) gaps |= (u64)is_gap(row[j]) << j;
        for (i32 block = 0; block < mixture.n_blocks; block++)
            answer(mixture, block, row, gaps, scratch);

        for (i32 j = 0; j < d; j++) {
            double most = NO_COMPONENT, weights = 0.0, sums = 0.0;
            for (i32 place = j; place < n_answers; place += d) most = max(most, evidence[place]);
            for (i32 step = COMPONENT_LANES / 2; step > 0; step /= 2)
                most = max(most, __shfl_xor_sync(ALL_LANES, most, step));
            for (i32 place = j; place < n_answers; place += d) {
                const double weight = rough_exp((evidence[place] - most) * (mixture.temper / 2));
                weights += weight;
                sums += weight * answers[place];
            }
            sums = total_of_components(sums);
            weights = total_of_components(weights);
            if (lane == 0 && i < n_rows) result[i * d + j] = sums / weights;
        }
    }
}
