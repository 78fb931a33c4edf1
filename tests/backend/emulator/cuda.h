// What a .cu file needs of CUDA C++ to build with g++. runtime.cpp runs the threads.
#pragma once

#define __global__
#define __device__
#define __constant__ static const
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define UNCHECKED __attribute__((no_sanitize_thread))

namespace emulator {
using Word = unsigned long long;
struct Index { unsigned x, y, z; };

// Calls, not variables, so that the memory checks do not see them.
Index thread_index(), block_index(), block_size(), grid_size();
void* static_shared(int declaration, unsigned long bytes);
void* dynamic_shared();
void block_barrier(int line);
void warp_barrier(unsigned mask, int line);
Word shuffle(unsigned mask, Word value, int lane, int line);
unsigned match(unsigned mask, Word value, Word wanted, int line);
void check_atomic(void* address, unsigned long bytes);
[[noreturn]] void fail(const char* format, ...);

template <class To, class From>
inline To bits_as(From value) {
    union { Word zero; From from; To to; } bits = {0};
    bits.from = value;
    return bits.to;
}

template <class T>
inline T shuffle_from(unsigned mask, T value, int lane, int line) {
    static_assert(sizeof(T) <= sizeof(Word) && !__is_class(T), "only numbers can be shuffled");
    const auto promoted = +value;
    return bits_as<decltype(+value)>(shuffle(mask, bits_as<Word>(promoted), lane, line));
}

inline int lane() { return thread_index().x % 32; }

// Threads switch only at barriers, so nothing can come between the load and the store.
template <class T, class Update>
UNCHECKED __attribute__((noinline)) T atomic(T* address, Update update) {
    check_atomic(address, sizeof(T));
    const T old = *address;
    *address = update(old);
    return old;
}

// Hands a kernel the bytes that CuPy would, but refuses an argument of the wrong width.
struct Arguments { void** values; const int* sizes; int count; };

template <int... Position, class... Parameters>
UNCHECKED void call(void (*kernel)(Parameters...), const Arguments* given) {
    if (given->count != sizeof...(Parameters)) fail("wrong number of arguments");
    if (((given->sizes[Position] != sizeof(Parameters)) || ...)) fail("argument of wrong width");
    kernel(*static_cast<Parameters*>(given->values[Position])...);
}
}  // namespace emulator

#define threadIdx (emulator::thread_index())
#define blockIdx (emulator::block_index())
#define blockDim (emulator::block_size())
#define gridDim (emulator::grid_size())

#define AT_LINE int line = __builtin_LINE()
inline void __syncthreads(AT_LINE) { emulator::block_barrier(line); }
inline void __syncwarp(unsigned mask = ~0u, AT_LINE) { emulator::warp_barrier(mask, line); }

template <class T>
inline T __shfl_sync(unsigned mask, T value, int lane, AT_LINE) {
    return emulator::shuffle_from(mask, value, lane & 31, line);
}
template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int flip, AT_LINE) {
    return emulator::shuffle_from(mask, value, emulator::lane() ^ flip, line);
}
template <class T>
inline T __shfl_up_sync(unsigned mask, T value, int step, AT_LINE) {
    const int lane = emulator::lane();
    return emulator::shuffle_from(mask, value, lane >= step ? lane - step : lane, line);
}
template <class T>
inline T __shfl_down_sync(unsigned mask, T value, int step, AT_LINE) {
    const int lane = emulator::lane();
    return emulator::shuffle_from(mask, value, lane + step < 32 ? lane + step : lane, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, AT_LINE) {
    return emulator::match(mask, vote != 0, 1, line);
}
inline int __any_sync(unsigned mask, int vote, AT_LINE) {
    return __ballot_sync(mask, vote, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, AT_LINE) {
    return __ballot_sync(mask, !vote, line) == 0;
}
inline unsigned __match_any_sync(unsigned mask, long long value, AT_LINE) {
    return emulator::match(mask, value, value, line);
}

// Only the overloads that CUDA has.
#define ATOMIC(name, T, result) \
    inline T name(T* address, T value) { \
        return emulator::atomic(address, [value](T old) UNCHECKED { \
            return static_cast<T>(result); \
        }); \
    }
#define INTEGER_ATOMICS(T) \
    ATOMIC(atomicAdd, T, old + value) ATOMIC(atomicOr, T, old | value) \
    ATOMIC(atomicAnd, T, old & value) ATOMIC(atomicExch, T, value) \
    ATOMIC(atomicMin, T, value < old ? value : old) \
    ATOMIC(atomicMax, T, value > old ? value : old) \
    inline T atomicCAS(T* address, T expected, T value) { \
        return emulator::atomic(address, [=](T old) UNCHECKED { \
            return old == expected ? value : old; \
        }); \
    }
INTEGER_ATOMICS(int)
INTEGER_ATOMICS(unsigned)
INTEGER_ATOMICS(unsigned long long)
ATOMIC(atomicMin, long long, value < old ? value : old)
ATOMIC(atomicMax, long long, value > old ? value : old)

#define MIN_MAX(T) \
    inline T min(T a, T b) { return b < a ? b : a; } \
    inline T max(T a, T b) { return b > a ? b : a; }
MIN_MAX(int) MIN_MAX(unsigned) MIN_MAX(long long) MIN_MAX(unsigned long long) MIN_MAX(double)

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline double __longlong_as_double(long long bits) { return emulator::bits_as<double>(bits); }
inline long long __double_as_longlong(double value) { return emulator::bits_as<long long>(value); }

// No log, exp or pow: they round differently on each device.
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline double fabs(double value) { return __builtin_fabs(value); }
inline double floor(double value) { return __builtin_floor(value); }
inline double ceil(double value) { return __builtin_ceil(value); }
inline double rint(double value) { return __builtin_rint(value); }
inline bool isnan(double value) { return value != value; }
