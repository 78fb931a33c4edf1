// Runs a kernel's threads as fibers, one block at a time, and checks every memory access.
//
// Kernels are compiled with -fsanitize=thread but linked to the hooks at the end of this file,
// not to the sanitizer. That gives exact bounds for each argument, and finds a race from the
// absence of a barrier between two accesses, whether or not this run's order made it harmful.
#include <ucontext.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <unordered_set>
#include <vector>

namespace emulator {
using Word = unsigned long long;
struct Index {
    unsigned x, y, z;
};
struct Arguments;
struct Range {
    uintptr_t start, end;
};
struct Traffic {
    Word bytes, sectors;  // of global memory: `kernels.Work` defines them
};
[[noreturn]] void fail(const char* format, ...);

namespace {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 64 << 10, POISON = 0xCD;
constexpr int MAX_SHARED_BYTES = 227 << 10, GUARD_BYTES = 4096, MAX_DECLARATIONS = 64;
constexpr int HISTORY_SIZE = 1 << 16, SECTOR_BYTES = 32;

struct Warp {
    unsigned ready, arrived;
    int line;
    Word epoch;  // When its lanes last met at a barrier.
    Word offered[32], exchanged[32];
    std::unordered_set<Word> sectors;  // Touched since its lanes last met.
};

// The latest write to an address. Addresses that share a slot evict each other.
struct Write {
    uintptr_t address;
    Word time;
    int thread;
    bool atomic;
};

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
alignas(64) char shared_memory[MAX_SHARED_BYTES + (MAX_DECLARATIONS + 2) * (GUARD_BYTES + 64)];
void* contexts[MAX_THREADS][5];
void* scheduler[5];
Warp warps[MAX_THREADS / 32];
Write history[HISTORY_SIZE];
std::vector<Range> global_ranges, shared_ranges;
char* declared[MAX_DECLARATIONS + 1];
std::minstd_rand dice;
char message[512];

void (*entry)(const Arguments*);
const Arguments* arguments;
int n_blocks, n_threads, n_fibers, block, thread, n_finished, n_waiting, barrier_line;
int shared_bytes;
Traffic* traffic;  // Null unless a test is counting.
unsigned ready_warps;
Word now, launch_epoch, block_start, block_epoch;

// __builtin_setjmp saves three words, which makes it ten times as fast as swapcontext.
[[noreturn]] __attribute__((noinline)) void jump(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) void switch_to(void** from, void** to) {
    if (__builtin_setjmp(from) == 0) jump(to);
}

int random_bit(unsigned bits) {
    static unsigned turn;
    turn = turn * 1664525u + 1013904223u;
    const int shift = turn >> 27;
    return (__builtin_ctz(bits >> shift | bits << (-shift & 31)) + shift) & 31;
}

// One warp runs, lanes in random order, as far as it can: warps in step would hide races.
void run_another(void** from) {
    int warp = thread / 32;
    if (!warps[warp].ready) {
        ready_warps &= ~(1u << warp);
        if (n_finished == n_threads) return switch_to(from, scheduler);
        if (!ready_warps) fail("deadlock: some threads wait at a barrier that others never reach");
        warp = random_bit(ready_warps);
    }
    thread = warp * 32 + random_bit(warps[warp].ready);
    if (from != contexts[thread]) switch_to(from, contexts[thread]);
}

void suspend() {
    warps[thread / 32].ready &= ~(1u << thread % 32);
    run_another(contexts[thread]);
}

void forget_sectors(Warp& warp) {
    if (!warp.sectors.empty()) std::unordered_set<Word>().swap(warp.sectors);
}

void wake_all() {
    for (int first = 0; first < n_threads; first += 32) {
        forget_sectors(warps[first / 32]);
        warps[first / 32].ready = n_threads - first >= 32 ? ~0u : (1u << (n_threads - first)) - 1;
        ready_warps |= 1u << first / 32;
    }
    block_epoch = ++now;
}

void fiber() {
    switch_to(contexts[n_fibers], scheduler);
    for (;;) {
        entry(arguments);
        n_finished++;
        suspend();
    }
}

__attribute__((noinline)) void make_fiber() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[n_fibers], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

Warp& meet_warp(unsigned mask, Word value, int line, bool orders_memory) {
    if (mask != ~0u) fail("line %d: only full-warp masks are emulated", line);
    Warp& warp = warps[thread / 32];
    if (warp.arrived && warp.line != line)
        fail("a warp diverged: lines %d and %d", warp.line, line);
    warp.line = line;
    warp.offered[thread % 32] = value;
    warp.arrived |= 1u << thread % 32;
    if (warp.arrived != ~0u) {
        suspend();
        return warp;
    }
    std::memcpy(warp.exchanged, warp.offered, sizeof warp.offered);
    forget_sectors(warp);
    warp.arrived = 0;
    warp.ready = ~0u;
    if (orders_memory) warp.epoch = ++now;
    return warp;
}

char* allocate_shared(size_t bytes) {
    if ((shared_bytes += bytes) > MAX_SHARED_BYTES) fail("too much shared memory");
    const uintptr_t end =
        shared_ranges.empty() ? uintptr_t(shared_memory) : shared_ranges.back().end;
    const uintptr_t start = (end + GUARD_BYTES + 63) / 64 * 64;
    shared_ranges.push_back({start, start + bytes});
    return static_cast<char*>(std::memset(reinterpret_cast<char*>(start), POISON, bytes));
}

bool covers(const std::vector<Range>& ranges, uintptr_t address, size_t bytes) {
    auto after = std::upper_bound(ranges.begin(), ranges.end(), address,
                                  [](uintptr_t value, Range range) { return value < range.start; });
    return after != ranges.begin() && address + bytes <= after[-1].end;
}

enum Access { READ, WRITE, ATOMIC };
const char* const ACCESS_NAMES[] = {"read", "write", "atomic"};

void count(uintptr_t address, size_t bytes, Access access) {
    traffic->bytes += bytes;
    for (Word sector = address / SECTOR_BYTES; sector * SECTOR_BYTES < address + bytes; sector++)
        traffic->sectors += warps[thread / 32].sectors.insert(2 * sector + (access != READ)).second;
}

inline void check(const void* pointer, size_t bytes, Access access, size_t alignment) {
    const uintptr_t address = uintptr_t(pointer);
    if (address - uintptr_t(stacks[thread]) < STACK_BYTES) return;
    const bool is_shared = address - uintptr_t(shared_memory) < sizeof shared_memory;
    const char* space = is_shared ? "shared" : "global";
    if (!covers(is_shared ? shared_ranges : global_ranges, address, bytes))
        fail("out-of-range %s of %zu bytes in %s memory", ACCESS_NAMES[access], bytes, space);
    if (address % alignment) fail("misaligned %s of %zu bytes", ACCESS_NAMES[access], bytes);
    if (traffic && !is_shared) count(address, bytes, access);

    Write& last = history[(address * 0x9E3779B97F4A7C15ull >> 48) % HISTORY_SIZE];
    if (last.address == address && !(last.atomic && access == ATOMIC)) {
        const bool other_block = last.time < block_start;
        const bool same_warp = last.thread / 32 == thread / 32;
        const Word ordered_before = std::max(block_epoch, same_warp ? warps[thread / 32].epoch : 0);
        if (other_block ? !is_shared && last.time >= launch_epoch
                        : last.thread != thread && last.time >= ordered_before)
            fail("race: %s of %zu bytes in %s memory that thread %d of %s block wrote",
                 ACCESS_NAMES[access], bytes, space, last.thread, other_block ? "another" : "this");
    }
    if (access != READ) last = {address, now, thread, access == ATOMIC};
}

__attribute__((noinline)) void run_block() {
    for (Range range : shared_ranges)
        std::memset(reinterpret_cast<char*>(range.start), POISON, range.end - range.start);
    for (int warp = 0; warp * 32 < n_threads; warp++) warps[warp].arrived = 0;
    n_finished = n_waiting = ready_warps = 0;
    wake_all();
    block_start = now;
    thread = dice() % n_threads;
    switch_to(scheduler, contexts[thread]);
}
}  // namespace

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = std::vsnprintf(message, sizeof message - 64, format, values);
    va_end(values);
    std::snprintf(message + length, 64, " (block %d, thread %d)", block, thread);
    n_fibers = 0;  // They are stuck inside the kernel.
    jump(scheduler);
}

Index thread_index() { return {unsigned(thread), 0, 0}; }
Index block_index() { return {unsigned(block), 0, 0}; }
Index block_size() { return {unsigned(n_threads), 1, 1}; }
Index grid_size() { return {unsigned(n_blocks), 1, 1}; }
void* dynamic_shared() { return declared[MAX_DECLARATIONS]; }

void* static_shared(int declaration, unsigned long bytes) {
    if (declaration >= MAX_DECLARATIONS) fail("too many __shared__ declarations in one file");
    if (!declared[declaration]) declared[declaration] = allocate_shared(bytes);
    return declared[declaration];
}

void block_barrier(int line) {
    if (n_waiting && barrier_line != line)
        fail("a block diverged: lines %d and %d", barrier_line, line);
    barrier_line = line;
    if (++n_waiting < n_threads) return suspend();
    n_waiting = 0;
    wake_all();
}

void warp_barrier(unsigned mask, int line) { meet_warp(mask, 0, line, true); }

Word shuffle(unsigned mask, Word value, int lane, int line) {
    return meet_warp(mask, value, line, false).exchanged[lane];
}

unsigned match(unsigned mask, Word value, Word wanted, int line) {
    const Warp& warp = meet_warp(mask, value, line, false);
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; lane++) lanes |= unsigned(warp.exchanged[lane] == wanted) << lane;
    return lanes;
}

void check_atomic(void* address, unsigned long bytes) { check(address, bytes, ATOMIC, bytes); }

// Returns null, or what went wrong. `ranges` are the arguments' memory, sorted and disjoint.
extern "C" const char* launch(void (*kernel)(const Arguments*), const Arguments* given, int blocks,
                              int threads, int dynamic_bytes, const Range* ranges, int n_ranges,
                              Traffic* counted) {
    entry = kernel, arguments = given, traffic = counted, n_blocks = blocks, n_threads = threads;
    for (; n_fibers < n_threads; n_fibers++) make_fiber();
    global_ranges.assign(ranges, ranges + n_ranges);
    shared_ranges.clear();
    std::fill_n(declared, MAX_DECLARATIONS, nullptr);
    shared_bytes = message[0] = 0;
    declared[MAX_DECLARATIONS] = allocate_shared(dynamic_bytes);
    launch_epoch = ++now;

    std::vector<int> order(n_blocks);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), dice);
    for (int next : order) {
        block = next;
        run_block();
        if (message[0]) return message;
    }
    return nullptr;
}

// Two neighbouring words may be moved as one, so 16 bytes need only the alignment of 8.
#define HOOKS(bytes, alignment)                                                        \
    void __tsan_read##bytes(void* address) { check(address, bytes, READ, alignment); } \
    void __tsan_write##bytes(void* address) { check(address, bytes, WRITE, alignment); }
extern "C" {
HOOKS(1, 1)
HOOKS(2, 2)
HOOKS(4, 4)
HOOKS(8, 8)
HOOKS(16, 8)
void __tsan_read_range(void* address, size_t bytes) { check(address, bytes, READ, 1); }
void __tsan_write_range(void* address, size_t bytes) { check(address, bytes, WRITE, 1); }
void __tsan_init() {}
}
}  // namespace emulator
