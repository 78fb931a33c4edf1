// Kernels with a planted fault each, which `broken` switches on. The emulator must catch them.
#include "lanes.cuh"

extern "C" __global__ void write_range(i32* out, i32 n, bool broken) {
    if (thread_index() < n + broken) out[thread_index()] = 1;
}

extern "C" __global__ void shared_range(i32* out, i32 n, bool broken) {
    __shared__ i32 cells[64];
    cells[threadIdx.x + broken] = 1;
    out[thread_index()] = cells[threadIdx.x + broken];
}

extern "C" __global__ void dynamic_shared_range(i32* out, i32 n, bool broken) {
    extern __shared__ i32 cells[];
    cells[threadIdx.x + broken] = 1;
    out[thread_index()] = cells[threadIdx.x + broken];
}

extern "C" __global__ void block_barrier(i32* out, i32 n, bool broken) {
    __shared__ i32 cells[64];
    cells[threadIdx.x] = 1;
    if (!broken) __syncthreads();
    out[thread_index()] = cells[63 - threadIdx.x];
}

extern "C" __global__ void warp_barrier(i32* out, i32 n, bool broken) {
    __shared__ i32 cells[64];
    cells[threadIdx.x] = 1;
    if (!broken) __syncwarp();
    out[thread_index()] = cells[threadIdx.x ^ 1];
}

extern "C" __global__ void thread_atomic(i32* out, i32 n, bool broken) {
    if (broken) out[blockIdx.x] += 1;
    else atomicAdd(&out[blockIdx.x], 1);
}

extern "C" __global__ void block_atomic(i32* out, i32 n, bool broken) {
    if (threadIdx.x > 0) return;
    if (broken) out[0] += 64;
    else atomicAdd(&out[0], 64);
}

extern "C" __global__ void early_exit(i32* out, i32 n, bool broken) {
    if (broken && threadIdx.x == 3) return;
    out[thread_index()] = warp_sum(1) / WARP;
}

struct Span {
    i32 first;
    i64* values;
    bool negate;
    double scale;
};

extern "C" __global__ void scale_span(Span span, i32 n) {
    for (i64 i = span.first + thread_index(); i < n; i += thread_count())
        span.values[i] = (i64)((span.negate ? -span.scale : span.scale) * span.values[i]);
}

// No fault: its traffic is known.
extern "C" __global__ void copy_strided(const i32* values, i32 stride, i32* out) {
    __shared__ i32 cells[64];
    cells[threadIdx.x] = values[thread_index() * stride];
    __syncthreads();
    out[thread_index()] = cells[63 - threadIdx.x];
}
