// The other instructions that warp-specialised kernels need: to elect a lane, synchronise, fence and move registers.
#pragma once
#include "base/types.cuh"

namespace ptx {

// True in exactly one lane of the warp. Unlike `lane() == 0`, it does not make the compiler assume that the warp has
// diverged, so warp-uniform values stay uniform.
INLINE bool elect_sync() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// Named barriers: a block has 16, and __syncthreads uses number 0. One opens when `threads` threads have come to it.
// `bar_sync` waits for that, and `bar_arrive` only counts itself in.
INLINE void bar_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
INLINE void bar_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Waits for all the threads of the cluster. It makes their `mbarrier_init`s visible, but not their other writes.
INLINE void barrier_cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
               ::: "memory");
}

// Makes this thread's ordinary writes to shared memory visible to TMA and wgmma, which reach that memory by a separate
// path, the async proxy.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stops the compiler from moving accesses to these registers across this point. It emits no instruction. It is needed
// above all because the compiler does not know that a wgmma goes on using its registers after it is issued.
template <int Count> INLINE void fence_operand(float (&registers)[Count]) {
  UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <class Integer, int Count> INLINE void fence_operand(Integer (&registers)[Count]) {
  UNROLL for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// Set the registers per thread of a warpgroup. `dec` gives some back to the block, and `inc` waits until it gets more.
template <int Registers> INLINE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers> INLINE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace ptx
