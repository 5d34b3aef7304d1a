// Wide heads on Hopper: the pipelines between a block's four warpgroups. forward/5_hopper_wide.cu has their roles.
// Macros: KEY_STAGES, VALUE_STAGES, WEIGHT_STAGES; KEY_CHUNK, the width of a stage of keys; VALUE_CHUNKS, their number
// in a row of values; CLUSTER, which is 1 or 2; USES_TMA, see loader.cuh.
#pragma once
#include "hopper/pipeline.cuh"
#include "hopper/products.cuh"
#include "wide/rows.cuh"

// The warpgroups, in order. An accumulator needs 160 registers, which is just what there is.
enum Role { LOADER, SCORER, FIRST_ACCUMULATOR };
constexpr int ACCUMULATORS = 2, WARPGROUPS = FIRST_ACCUMULATOR + ACCUMULATORS, THREADS = WARPGROUPS * ptx::WARPGROUP;
constexpr int LOADER_REGISTERS = 32, CONSUMER_REGISTERS = consumer_registers(WARPGROUPS - 1, LOADER_REGISTERS);

// A block of 64 keys takes 64 KB, so there is no room to double-buffer whole tiles. Instead they pass through the
// pipelines in chunks of 128 columns, and each chunk is refilled as soon as its product is done.
constexpr int BLOCK = 64, CHUNK = 128;
using KeyChunk = SharedTile<BLOCK, KEY_CHUNK>;
using ValueChunk = SharedTile<BLOCK, CHUNK>;
using Weights = SharedTile<WARPGROUP_ROWS, BLOCK>;

// What goes with a tile of weights.
struct WeightsInfo {
  float corrections[WARPGROUP_ROWS];  // see `Correction`
  int last;                           // of the work item
};

struct Destinations {
  Destination rows[WARPGROUP_ROWS];
};

// The tiles are kept apart from the rest, since their alignment would pad it to 1 KB.
struct SharedTiles {
  KeyChunk keys[KEY_STAGES];
  ValueChunk values[ACCUMULATORS][VALUE_STAGES];  // the even chunks, and the odd ones
  Weights weights[WEIGHT_STAGES];
};

struct SharedSignals {
  Destinations destinations[1];
  WeightsInfo infos[WEIGHT_STAGES];
  PipelineBarriers<KEY_STAGES> keys;
  PipelineBarriers<VALUE_STAGES> values[ACCUMULATORS];
  PipelineBarriers<WEIGHT_STAGES> weights[ACCUMULATORS];
  PipelineBarriers<1> finished;

  // In a cluster both blocks load into each chunk, so both must have released it.
  INLINE void init() {
    constexpr int WRITERS = USES_TMA ? 1 : ptx::WARPGROUP;
    keys.init(WRITERS, 4 * CLUSTER);
    for (auto& barriers : values) barriers.init(WRITERS, 4 * CLUSTER);
    for (auto& barriers : weights) barriers.init(4, 4);
    finished.init(ptx::WARPGROUP, ACCUMULATORS * ptx::WARPGROUP);
  }
};

// A loader that does not wait for its `cp.async` cannot fence it, so the reader does.
template <class Pipeline> INLINE auto& wait_for_chunk(Pipeline& pipeline) {
  auto& chunk = pipeline.wait();
  if (!USES_TMA) ptx::fence_proxy_async();
  return chunk;
}

template <class Pipeline> INLINE void release_previous_chunk(Pipeline& pipeline) {
  if constexpr (CLUSTER > 1) pipeline.template release_previous_in_cluster<CLUSTER>();
  else pipeline.release_previous();
}

// The first of this warp's rows, within its warpgroup's 64.
INLINE int my_top_row() { return threadIdx.x / WARP % 4 * 16; }

// Gives each warpgroup its registers, and calls the function for its role. Accumulators are told which they are.
template <class Load, class Score, class Accumulate>
INLINE void run_roles(Load load, Score score, Accumulate accumulate) {
  if (const int role = warp_index() / 4; role == LOADER) {
    ptx::setmaxnreg_dec<LOADER_REGISTERS>();
    load();
  } else if (role == SCORER) {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    score();
  } else {
    ptx::setmaxnreg_inc<CONSUMER_REGISTERS>();
    accumulate(role - FIRST_ACCUMULATOR);
  }
}
