// Wide heads on Hopper: an accumulator warpgroup. It holds every other chunk of the result's columns, and adds
// weights * values to them. It knows nothing of the work item, which leaves it nearly all its registers for the sums.
#pragma once
#include "wide/pipelines.cuh"

struct Accumulator {
  static constexpr int MAX_CHUNKS = ceil_div(VALUE_CHUNKS, ACCUMULATORS);
  SharedSignals& signals;
  int number;
  Pipeline<ValueChunk, VALUE_STAGES> values;
  Pipeline<Weights, WEIGHT_STAGES> weights;
  Pipeline<Destinations, 1> finished;

  INLINE Accumulator(SharedTiles& tiles, SharedSignals& signals, int number)
      : signals(signals),
        number(number),
        values(tiles.values[number], signals.values[number]),
        weights(tiles.weights, signals.weights[number]),
        finished(signals.destinations, signals.finished) {}

  // Does one work item. Then it calls store(destination, sums, r, first_column) for each of a thread's rows and chunks.
  template <class Store> INLINE void run(Store store) {
    if (VALUE_CHUNKS % ACCUMULATORS && number) run_with<VALUE_CHUNKS / ACCUMULATORS>(store);
    else run_with<MAX_CHUNKS>(store);
  }

 private:
  template <int Chunks, class Store> INLINE void run_with(Store store) {
    Fragment<CHUNK> sums[Chunks] = {};
    bool last = false;
    NO_UNROLL while (!last) {
      const Weights& tile = weights.wait();
      const WeightsInfo& info = signals.infos[weights.count % WEIGHT_STAGES];
      const float upper = info.corrections[my_top_row() + fragment_row(0)];
      const float lower = info.corrections[my_top_row() + fragment_row(1)];
      last = __any_sync(ALL_LANES, info.last);  // the vote tells the compiler that the loop is uniform
      const Correction correction{{upper, lower}, bool(__any_sync(ALL_LANES, upper != 1 || lower != 1))};
      UNROLL for (auto& each : sums) correction.apply(each);
      __syncwarp();

      UNROLL for (int i = 0; i < Chunks; ++i) {
        // If v lies in k, the scorer has fenced this chunk already.
        start_adding_product(sums[i], tile, V_IN_K ? values.wait() : wait_for_chunk(values));
        if (i > 0) finish_products<1>(), release_previous_chunk(values);
        values.advance();
      }
      finish_products<0>();
      UNROLL for (auto& each : sums) ptx::fence_operand(each.registers);
      release_previous_chunk(values);
      weights.release();
    }

    const auto& destinations = finished.wait();
    UNROLL for (int r = 0; r < 2; ++r) {
      const Destination destination = destinations.rows[my_top_row() + fragment_row(r)];
      UNROLL for (int i = 0; i < Chunks; ++i) store(destination, sums[i], r, (i * ACCUMULATORS + number) * CHUNK);
    }
    finished.advance();
    finished.release_previous_per_thread();
    __syncwarp();
  }
};
