// Warp specialisation: the pipelines through which producers feed consumers, and the consumers' ping-pong schedule.
#pragma once
#include "common/warp.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/sync.cuh"
#include "ptx/wgmma.cuh"

// The registers per thread that each consumer can have. All warpgroups start with an equal share, and the producer
// gives most of its own away with `setmaxnreg`.
__host__ __device__ constexpr int consumer_registers(int consumers, int producer_registers) {
  const int equal_share = 65536 / ((1 + consumers) * ptx::WARPGROUP) / 8 * 8;
  return equal_share + (equal_share - producer_registers) / consumers;
}

// Each stage of a pipeline has two barriers: `full` says that it may be read, and `empty` that it may be overwritten.
// They are kept apart from the stages, whose alignment would pad them to 1 KB.
template <int Stages> struct PipelineBarriers {
  ptx::Mbarrier full[Stages], empty[Stages];

  // `readers` is a number of warps if they use `release`, and of threads if they use `pop`.
  INLINE void init(int writing_threads, int readers) {
    for (int i = 0; i < Stages; ++i) {
      ptx::mbarrier_init(full[i], writing_threads);
      ptx::mbarrier_init(empty[i], readers);
    }
  }
};

// For a stage that is a plain struct. Readers copy it whole, so its padding and unused fields need a value too.
template <class Stage> INLINE void clear(Stage& stage) { memset(&stage, 0, sizeof(stage)); }

// One thread's position in a pipeline: a circular buffer of stages in shared memory. Producers and consumers each go
// round it in order, and the phase of a stage's barriers flips with each round.
template <class Stage, int Stages> struct Pipeline {
  Stage (&stages)[Stages];
  PipelineBarriers<Stages>& barriers;
  u32 count = 0;

  INLINE Pipeline(Stage (&stages)[Stages], PipelineBarriers<Stages>& barriers) : stages(stages), barriers(barriers) {}

  // For producers. Waits for an empty stage and calls fill(stage, full), which must see that `full` gets its arrivals.
  template <class Fill> INLINE void write(Fill fill) {
    ptx::mbarrier_wait(barriers.empty[index()], phase() ^ 1);  // in the first round, this returns at once
    fill(stages[index()], barriers.full[index()]);
    ++count;
  }

  // The same for a plain struct, which the first warp of the block sends.
  INLINE void push(const Stage& value) {
    if (threadIdx.x == 0)
      write([&](Stage& stage, ptx::Mbarrier& full) {
        stage = value;
        ptx::mbarrier_arrive(full);
      });
    __syncwarp();
  }

  // For consumers of tiles. A warp's products read a tile as one, so a single lane releases it for the whole warp.
  INLINE const Stage& wait() {
    ptx::mbarrier_wait(barriers.full[index()], phase());
    return current();
  }
  INLINE const Stage& current() const { return stages[index()]; }
  INLINE void release() {
    if (ptx::elect_sync()) ptx::mbarrier_arrive(barriers.empty[index()]);
    ++count;
  }
  // For a tile of which the lanes have also read a part themselves.
  INLINE void release_after_reading() {
    __syncwarp();
    release();
  }
  // Moves on to the next stage but keeps this one, until one of the `release_previous` functions is called.
  INLINE void advance() { ++count; }
  INLINE const Stage& previous() const { return stages[(count - 1) % Stages]; }
  INLINE void release_previous() {
    if (ptx::elect_sync()) ptx::mbarrier_arrive(barriers.empty[(count - 1) % Stages]);
  }
  // For a stage that multicast fills: every block of the cluster writes part of it, so each must be told.
  template <int Blocks> INLINE void release_previous_in_cluster() {
    if (lane() < Blocks) ptx::mbarrier_arrive_cluster(barriers.empty[(count - 1) % Stages], lane());
  }

  // For consumers that read a stage with ordinary loads. Lanes may then be out of step, so each thread arrives itself.
  INLINE Stage pop() {
    const Stage copy = wait();
    ptx::mbarrier_arrive(barriers.empty[index()]);
    ++count;
    return copy;
  }
  INLINE void release_previous_per_thread() { ptx::mbarrier_arrive(barriers.empty[(count - 1) % Stages]); }

 private:
  INLINE u32 index() const { return count % Stages; }
  INLINE u32 phase() const { return count / Stages % 2; }
};

// Ping-pong scheduling: the consumer warpgroups take turns to start their products, by way of named barriers. That
// keeps them out of step, so that while one does its softmax, another has the tensor cores.
template <int Consumers> struct PingPong {
  int consumer;

  INLINE explicit PingPong(int consumer) : consumer(consumer) {
    if (consumer == Consumers - 1) pass();
  }
  INLINE void wait() const { ptx::bar_sync(1 + consumer, 2 * ptx::WARPGROUP); }
  INLINE void pass() const { ptx::bar_arrive(1 + (consumer + 1) % Consumers, 2 * ptx::WARPGROUP); }
};
