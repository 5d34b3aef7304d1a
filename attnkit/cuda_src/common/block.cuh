// One step of a work item: a block of keys, or a block of queries if the item is a tile of keys.
#pragma once

struct Block {
  int first;         // its first key, or query
  bool all_visible;  // the variant masks none of it, so its pairs need no test
  bool last;         // of this work item
};
