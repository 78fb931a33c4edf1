// Types, indices and warp-wide helpers for every kernel. NVRTC has no <stdint.h> or <math.h>.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

constexpr i32 WARP = 32;
constexpr i32 BLOCK = 256;
constexpr i32 WARPS_PER_BLOCK = BLOCK / WARP;
constexpr u32 ALL_LANES = 0xffffffffu;

__device__ inline i32 lane_index() { return threadIdx.x % WARP; }
__device__ inline i32 warp_in_block() { return threadIdx.x / WARP; }
__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return (i64)gridDim.x * blockDim.x; }
__device__ inline i64 warp_index() { return thread_index() / WARP; }
__device__ inline i64 warp_count() { return thread_count() / WARP; }

__device__ inline double not_a_number() { return __longlong_as_double(0x7ff8000000000000LL); }
__device__ inline double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
__device__ inline bool is_gap(double value) { return value != value; }

// CUDA has no signed 64-bit atomic add; in two's complement the unsigned one is the same.
__device__ inline i64 atomic_add(i64* total, i64 amount) {
    return (i64)atomicAdd((u64*)total, (u64)amount);
}

// The run that holds `position`, given where each of `n_runs` starts. Runs may be empty.
template <class T>
__device__ inline i32 run_of(const T* starts, i32 n_runs, i64 position) {
    i32 low = 0, high = n_runs;
    while (high - low > 1) {
        const i32 middle = low + (high - low) / 2;
        if (starts[middle] <= position) low = middle;
        else high = middle;
    }
    return low;
}

// The helpers below need all 32 lanes, and give each of them the answer.

template <class T>
__device__ inline T from_lane(T value, i32 lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}

// For integers only: a floating-point sum in this order would differ from the CPU's.
template <class T>
__device__ inline T warp_sum(T value) {
    for (i32 step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
    return value;
}

template <class T>
__device__ inline T warp_max(T value) {
    for (i32 step = WARP / 2; step > 0; step /= 2) {
        const T other = __shfl_xor_sync(ALL_LANES, value, step);
        if (other > value) value = other;
    }
    return value;
}

template <class T>
__device__ inline T warp_min(T value) {
    for (i32 step = WARP / 2; step > 0; step /= 2) {
        const T other = __shfl_xor_sync(ALL_LANES, value, step);
        if (other < value) value = other;
    }
    return value;
}

// The sum over this lane and the lanes below it. Only the first `width` lanes get it right.
template <class T>
__device__ inline T warp_scan(T value, i32 width = WARP) {
    for (i32 step = 1; step < width; step *= 2) {
        const T below = __shfl_up_sync(ALL_LANES, value, step);
        if (lane_index() >= step) value += below;
    }
    return value;
}

// How many of the lanes below this one are set in a ballot.
__device__ inline i32 rank_in(u32 ballot) { return __popc(ballot & ((1u << lane_index()) - 1u)); }
__device__ inline i32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }
