// The pipeline between a producer and two consumers, for steps 7 to 9.
// Tiles are counted from 0. Number n goes through stage n % STAGES, in that stage's phase n / STAGES.
#pragma once
#include "attnkit_tma.cuh"
#include "warpgroup_products.cuh"

constexpr int STAGES = 3, THREADS = WARPGROUP + CONSUMER_THREADS;
// At launch every thread has 168 registers. The producer gives up most of its own, and the consumers take those.
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = 240;

struct Pipeline {
  Stage stages[STAGES];
  ptx::Mbarrier full[STAGES], empty[STAGES];

  INLINE void init() {
    if (threadIdx.x == 0) {
      for (auto& barrier : full) ptx::mbarrier_init(barrier, 1);
      for (auto& barrier : empty) ptx::mbarrier_init(barrier, CONSUMER_THREADS);
      ptx::fence_proxy_async();
    }
    __syncthreads();
  }

  // For the producer: the loads of step 6.
  INLINE void start_loading(u32 n, const TensorMap& k_map, const TensorMap& v_map, const Assignment& mine, int first) {
    const u32 s = n % STAGES;
    ptx::fence_proxy_async();  // step 9 reads a stage with ordinary loads, and TMA must not overtake those
    ptx::mbarrier_arrive_expect_tx(full[s], sizeof(Stage));
    UNROLL for (int column = 0; column < DIM; column += 64) {
      ptx::tma_load(&stages[s].k(0, column), k_map, column, first, mine.kv_head, mine.batch, full[s]);
      ptx::tma_load(&stages[s].v(0, column), v_map, column, first, mine.kv_head, mine.batch, full[s]);
    }
  }

  // For the consumers.
  INLINE Stage& stage(u32 n) { return stages[n % STAGES]; }
  INLINE void wait_until_full(u32 n) { ptx::mbarrier_wait(full[n % STAGES], n / STAGES % 2); }
  INLINE void release(u32 n) { ptx::mbarrier_arrive(empty[n % STAGES]); }
};
NEEDS_SHARED_MEMORY(Pipeline)
