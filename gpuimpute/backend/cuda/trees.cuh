// Hashes, bags and split rules: the twins of cpu/trees.py and of the constants in types.py.
#include "lanes.cuh"

constexpr i32 N_BINS = 256;
constexpr i32 SPLIT_CLASSES = 32;
constexpr i32 SUBSET_WORDS = 8;
constexpr i32 BAG_CUTS = 8;
constexpr i32 ALWAYS_LEFT = 511;
constexpr i32 SUBSET_RULE = -1;
constexpr i64 TARGET_UNIT = 34359738368;
constexpr i32 LEAF_UNIT = 65536;

constexpr u32 BAG_STREAM = 0;
constexpr u32 CLASS_STREAM = 1;
constexpr u32 NODE_STREAM = 2;
constexpr u32 FIRST_DRAW = 2;

// Aligned, so that a step down a tree is one 16-byte load.
struct __align__(16) Node {
    i32 column, rule, left, right;
};

// Which rows each tree of a batch drew.
struct Bags {
    const u32* seeds;
    const i64* cuts;
    const i32* weights;
    const i32* weights_of;
    i64 n_rows;
    i32 n_trees;
};

__device__ inline u32 mix(u32 word) {
    word = (word ^ word >> 16) * 0x7FEB352Du;
    word = (word ^ word >> 15) * 0x846CA68Bu;
    return word ^ word >> 16;
}

__device__ inline u32 derive(u32 key, u32 number) { return mix(key + (number + 1) * 0x9E3779B9u); }

__device__ inline u32 stream_key(const Bags& bags, i32 tree, u32 stream) {
    return derive(derive(bags.seeds[tree / bags.n_trees], tree % bags.n_trees), stream);
}

// A row's weight in its forest, times the number of times that the tree drew it.
__device__ inline i32 weight_in_tree(const Bags& bags, i32 forest, u32 bag_key, i32 row) {
    const i64 draw = derive(bag_key, row);
    const i64* cuts = bags.cuts + (i64)forest * BAG_CUTS;
    i32 times = 0;
    while (times < BAG_CUTS && draw >= cuts[times]) times++;
    return times ? times * bags.weights[bags.weights_of[forest] * bags.n_rows + row] : 0;
}

__device__ inline i32 shuffled(i32 rule, i32 bin) {
    return (bin * (rule >> 8) + (rule >> 16)) & 255;
}

// `subset` is read only under SUBSET_RULE.
__device__ inline bool goes_left(i32 rule, const u32* subset, i32 bin) {
    if (rule == SUBSET_RULE) return subset[bin >> 5] >> (bin & 31) & 1;
    return shuffled(rule, bin) <= (rule & 255);
}
