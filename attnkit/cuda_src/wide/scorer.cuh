// Wide heads on Hopper: the scorer's side of the pipelines. It multiplies its resident rows by each block of keys, and
// sends the weights on to the accumulators.
#pragma once
#include "mma/operands.cuh"
#include "ptx/prefetch.cuh"
#include "wide/pipelines.cuh"

INLINE void sync_scorer() { ptx::bar_sync(1, ptx::WARPGROUP); }

// 64 rows that stay for a whole work item, such as its queries. The first `Held` columns are kept in registers. That
// leaves more shared memory for the pipelines, and more of its bandwidth too: a product that is only 64 wide takes as
// long to read both operands from there as to multiply them.
template <int Depth, int Held> struct Resident {
  static constexpr int REST = Depth - Held;
  SharedTile<WARPGROUP_ROWS, REST>& rest;
  OperandFragment<Element> held[Held ? Held / 16 : 1];

  // `find(r)` gives row `r` of the warp's 16. The held columns pass through shared memory first, so it takes several
  // rounds. After a prefetch, only the first waits for main memory.
  template <class Find> INLINE void load(int columns, Find find) {
    auto copy = [&](int left) {
      start_gathering<WARP, 16>(rest, my_top_row(), left, columns, find);
      ptx::cp_async_wait_all();
      __syncwarp();
    };
    if (const Row<Element> row = find(lane() % 16); Held && COPY_BYTES == 16 && lane() < 16 && row.exists)
      ptx::cp_async_bulk_prefetch(row.data, columns * sizeof(Element));
    __syncwarp();
    sync_scorer();  // the previous item's products are done
    UNROLL for (int left = 0; left < Held; left += REST) {
      copy(left);
      UNROLL for (int d = left; d < min(left + REST, Held); d += 16)
        held[d / 16] = load_a(rest, my_top_row(), d - left);
      __syncwarp();
    }
    copy(Held);
    ptx::fence_proxy_async();
    sync_scorer();
  }

  // Starts to add a chunk's part of the dot products. The first chunk overwrites them.
  template <class Chunk> INLINE void start_product(Fragment<BLOCK>& dots, const Chunk& chunk, int left) {
    using Wgmma = ptx::Wgmma<BLOCK>;
    ptx::wgmma_fence();
    UNROLL for (int d = left; d < min(left + CHUNK, Depth); d += 16) {
      if (d < Held) Wgmma::mma_async_rs_k_major(dots.registers, held[d / 16].registers, describe(chunk, d - left), d);
      else Wgmma::mma_async_ss(dots.registers, describe(rest, d - Held), describe(chunk, d - left), d);
    }
    ptx::wgmma_commit_group();
  }
};

struct Scorer {
  SharedSignals& signals;
  Pipeline<KeyChunk, KEY_STAGES> keys;
  Pipeline<ValueChunk, VALUE_STAGES> values[ACCUMULATORS];
  Pipeline<Weights, WEIGHT_STAGES> weights[ACCUMULATORS];  // the same tiles, with barriers for each accumulator
  Pipeline<Destinations, 1> finished;

  INLINE Scorer(SharedTiles& tiles, SharedSignals& signals)
      : signals(signals),
        keys(tiles.keys, signals.keys),
        values{{tiles.values[0], signals.values[0]}, {tiles.values[1], signals.values[1]}},
        weights{{tiles.weights, signals.weights[0]}, {tiles.weights, signals.weights[1]}},
        finished(signals.destinations, signals.finished) {}

  // Starts dots = resident * transpose(the next block). Its first `SharedChunks` chunks are those that the accumulators
  // will use too, so they come through the values' pipelines, and the accumulators release them.
  template <int SharedChunks, int Depth, int Held>
  INLINE void start_dots(Fragment<BLOCK>& dots, Resident<Depth, Held>& resident) {
    UNROLL for (int chunk = 0; chunk * CHUNK < Depth; ++chunk) {
      if (chunk < SharedChunks) {
        resident.start_product(dots, wait_for_chunk(values[chunk % ACCUMULATORS]), chunk * CHUNK);
        values[chunk % ACCUMULATORS].advance();
      } else {
        resident.start_product(dots, wait_for_chunk(keys), chunk * CHUNK);
        if (chunk > SharedChunks) finish_products<1>(), release_previous_chunk(keys);
        keys.advance();
      }
    }
  }

  // Waits for the dot products, and releases the last chunk of keys if they used any.
  INLINE void finish_dots(Fragment<BLOCK>& dots, bool used_keys) {
    finish_products<0>(dots);
    if (used_keys) release_previous_chunk(keys);
  }

  // Writes a tile of weights. An accumulator takes it once it has been sent to that one.
  INLINE void write_weights(const Fragment<BLOCK>& wide, const Correction& correction, bool last) {
    PackedFragment<BLOCK> packed;
    packed.round_from(wide);
    WeightsInfo& info = signals.infos[weights[0].count % WEIGHT_STAGES];
    weights[1].write([](Weights&, ptx::Mbarrier&) {});  // both must have released the stage
    weights[0].write([&](Weights& tile, ptx::Mbarrier&) {
      UNROLL for (int column = 0; column < BLOCK; column += 16)
        ptx::stmatrix(&tile.near(my_top_row(), column, lane() % 16, lane() / 16 * 8), packed.registers + column / 4);
    });
    UNROLL for (int r = 0; r < 2; ++r)
      if (lane_in_quad() == 0) info.corrections[my_top_row() + fragment_row(r)] = correction.factor[r];
    if (threadIdx.x % ptx::WARPGROUP == 0) info.last = last;
    ptx::fence_proxy_async();
    __syncwarp();
  }

  // Sends the latest weights to the accumulators from `first` up to `end`.
  INLINE void send(int first, int end) {
    const u32 stage = (weights[0].count - 1) % WEIGHT_STAGES;
    UNROLL for (int accumulator = first; accumulator < end; ++accumulator)
      if (ptx::elect_sync()) ptx::mbarrier_arrive(signals.weights[accumulator].full[stage]);
  }

  // Ends a work item. `destination(r)` says where a thread's row `r` goes.
  template <class Find> INLINE void send_destinations(Find destination) {
    finished.write([&](Destinations& stage, ptx::Mbarrier& full) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const Destination found = destination(r);
        if (lane_in_quad() == 0) stage.rows[my_top_row() + fragment_row(r)] = found;
      }
      ptx::mbarrier_arrive(full);
    });
    __syncwarp();
  }
};
