// Sparse attention, in which `indices` give each block of queries a list of blocks of keys.
// Macros, all from gpu/programs.py: HAS_INDICES; INDEX_QUERIES and INDEX_KEYS, the sizes of those blocks; GATHERS_KEYS;
// PACKED_HEADS.
//
// sparse/lists.cu first cleans the lists. The usual kernels then read them in one of two ways:
//   If the blocks are made of whole tiles, a kernel just visits the tiles that are listed (list_walk.cuh).
//   If not, it *gathers* the listed keys into tiles, and packs PACKED_HEADS heads into its rows (gathered_head.cuh).
#pragma once
#include "base/types.cuh"

#ifndef HAS_INDICES
#define HAS_INDICES 0
#define GATHERS_KEYS 0
#define PACKED_HEADS 1
#endif

// A cleaned list. Every entry has some visible pair, and in the first `unmasked` all pairs are.
struct IndexList {
  const int* entries;
  int count, unmasked;
};

// An entry of a transposed list: a list that has some block of keys, and where in the list that is.
struct alignas(8) ListedIn {
  u32 position, list;  // as a u64, it sorts by list and then by position
};

// Where one block of keys has its transposed list.
struct Segment {
  int start, count;
};

struct IndexLists {
  static constexpr int HEADER_INTS = 2;  // `count` and `unmasked`

  int* lists;           // (batch, heads, blocks of queries, HEADER_INTS + capacity)
  int heads, capacity;  // those of the caller's `indices`
  // The transposed lists, for the backward pass. sparse/transpose.cu makes them.
  Segment* segments;  // (batch, kv_heads, blocks of keys)
  ListedIn* listed_in;
};
