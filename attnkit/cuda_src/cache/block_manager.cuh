// Which pages each sequence of a KV cache holds, and the tokens to append. cache/block_manager.py describes the arrays,
// and cache/gpu.py fills in these structs.
#pragma once
#include "common/pages.cuh"

struct Status {
  int free_count, refused, failed;  // `refused` is for the latest append, and `failed` stays set until it is cleared
};

struct BlockManager {
  Status* status;
  i64 *starts, *lengths;
  int *table, *ref_counts, *free_pages;
  i64 max_pages, page_size, max_length, window;  // `window` is -1 if there is none
  int recycles_late;
};

// The new tokens of one append. Entry i of the batch goes to sequence targets[i].
struct Batch {
  Integers targets;  // if there are none, entry i goes to sequence i
  Side side;
  i64 count, rows;

  INLINE int target(int entry) const { return targets ? targets[entry] : entry; }

  // An entry's number of tokens, or -1 if its cu_seqlens or length is invalid. Unlike attention, it clamps nothing.
  INLINE int tokens(int entry) const {
    const i64 start = side.cu_seqlens ? side.cu_seqlens[entry] : 0;
    const i64 end = side.cu_seqlens ? side.cu_seqlens[entry + 1] : rows;
    if (start < 0 || end < start || end > rows || (entry == 0 && start)) return -1;
    const i64 length = side.lengths ? side.lengths[entry] : end - start;
    return 0 <= length && length <= end - start ? length : -1;
  }
};
