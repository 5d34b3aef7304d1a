// Chooses each sequence's next token, as nn/sampling.py does on the host, and adds it to the sequence. So a step of
// generation needs nothing from the host, and a graph can repeat it. Macro: THREADS, of each sequence's block.
#include "common/reduce.cuh"
#include "layers/pack.cuh"
#include "ptx/pdl.cuh"

struct GenerationState {
  i64* tokens;             // (sequences, capacity): the new ones
  const double* uniforms;  // the same shape: the random number for each token
  i64 *last_tokens, *counts;
  int* failed;  // set if a logit is not finite
  i64 capacity;
};

struct SamplingParams {
  double temperature, top_p;
  int top_k;
};

struct Logits {
  const Element* row;  // padded to whole packs
  int count;

  // Calls visit(logit, token) for this thread's share.
  template <class Visit> INLINE void each(Visit visit) const {
    constexpr int AT_ONCE = 4, STEP = THREADS * WIDEST_PACK;  // several loads are in flight
    const int last_pack = (count - 1) / WIDEST_PACK;
    NO_UNROLL for (int first = threadIdx.x * WIDEST_PACK; first < count; first += AT_ONCE * STEP) {
      uint4 bits[AT_ONCE];
      UNROLL for (int j = 0; j < AT_ONCE; ++j)
        bits[j] = reinterpret_cast<const uint4*>(row)[min((first + j * STEP) / WIDEST_PACK, last_pack)];
      UNROLL for (int j = 0; j < AT_ONCE; ++j)
        UNROLL for (int i = 0; i < WIDEST_PACK; ++i)
          if (const int token = first + j * STEP + i; token < count)
            visit(Sum(reinterpret_cast<const Pack<Element>&>(bits[j]).data[i]), token);
    }
  }
};

// The float in place `rank` of all the bit patterns, sorted by value. Negative floats sort in reverse of their bits.
INLINE Sum float_of_rank(u64 rank) {
  constexpr u64 MIDDLE = 1ull << (8 * sizeof(Sum) - 1);
  const u64 bits = rank & MIDDLE ? rank ^ MIDDLE : ~rank;
  return sizeof(Sum) == 8 ? Sum(__longlong_as_double(bits)) : Sum(__uint_as_float(bits));
}

// The sum of term(logit) over the logits that reach a threshold.
template <class Term> INLINE auto sum_from(const Logits& logits, Sum threshold, Term term) {
  decltype(term(0)) sum = 0;
  logits.each([&](Sum logit, int) {
    if (logit >= threshold) sum += term(logit);
  });
  return sum_across<THREADS>(sum);
}

// The highest threshold at which that sum is `wanted` or more. It is found by bisection on its rank, a bit at a time,
// which needs no sort. Widened 16-bit logits have no bits in the last places.
template <class Term> INLINE Sum threshold_for(const Logits& logits, double wanted, Term term) {
  constexpr u64 LAST_BIT = sizeof(Element) > 2 ? 1 : is_float16<Element> ? 1 << 13 : 1 << 16;
  u64 rank = 0;
  for (u64 bit = 1ull << (8 * sizeof(Sum) - 1); bit >= LAST_BIT; bit /= 2) {
    const double sum = sum_from(logits, float_of_rank(rank | bit), term);
    if (sum >= wanted) rank |= bit;
    if (sum == wanted) break;
  }
  return float_of_rank(rank);
}

// The index at which the running sum of the weights passes `target`. The weights before it are taken off `target`.
template <class Weight> INLINE int find(int begin, int end, double& target, Weight weight) {
  int found = begin;
  for (int i = begin; i < end; ++i) {
    const double next = weight(i);
    if (next > 0) found = i;  // rounding may carry the target past the end
    if (target < next) break;
    target -= next;
  }
  return found;
}

// Samples by inverting the cumulative distribution. Each thread sums the weights of a chunk of tokens. Thread 0 then
// finds the chunk, and the token in it.
INLINE int sample(const Logits& logits, Sum largest, const SamplingParams& params, double uniform) {
  __shared__ double chunk_sums[THREADS];
  auto weight_of = [&](Sum logit) -> double { return exp(Sum((double(logit) - largest) / params.temperature)); };
  Sum threshold = minus_infinity();
  if (params.top_k < logits.count) threshold = threshold_for(logits, params.top_k, [](Sum) { return 1; });
  if (params.top_p < 1) {
    const double wanted = params.top_p * sum_from(logits, threshold, weight_of);
    threshold = fmax(threshold, threshold_for(logits, wanted, weight_of));
  }
  auto weight = [&](int token) -> double {
    return token >= logits.count || logits.row[token] < threshold ? 0 : weight_of(logits.row[token]);
  };
  const int chunk = ceil_div(logits.count, THREADS);
  double sum = 0;
  for (int i = 0; i < chunk; ++i) sum += weight(threadIdx.x * chunk + i);
  chunk_sums[threadIdx.x] = sum;
  double target = uniform * sum_across<THREADS>(sum);
  if (threadIdx.x) return 0;
  const int first = chunk * find(0, THREADS, target, [&](int thread) { return chunk_sums[thread]; });
  return find(first, first + chunk, target, weight);
}

extern "C" __global__ __launch_bounds__(THREADS) void sample(const Element* all_logits, const i64 row_stride,
                                                             const int vocab_size, const GenerationState state,
                                                             const SamplingParams params) {
  ptx::griddepcontrol_launch_and_wait();
  const Logits logits{all_logits + blockIdx.x * row_stride, vocab_size};
  const i64 count = state.counts[blockIdx.x], index = blockIdx.x * state.capacity + count;

  Sum my_largest = minus_infinity();
  int token = 0;
  bool failed = false;
  logits.each([&](Sum logit, int candidate) {
    failed |= !isfinite(logit);
    if (logit > my_largest) my_largest = logit, token = candidate;
  });
  if (failed) *state.failed = true;
  const Sum largest = max_across<THREADS>(my_largest);
  if (my_largest < largest) token = vocab_size;
  if (params.temperature == 0) token = reduce_across<THREADS>(token, [](int a, int b) { return min(a, b); });
  else token = sample(logits, largest, params, state.uniforms[index]);

  if (threadIdx.x) return;
  state.tokens[index] = state.last_tokens[blockIdx.x] = token;
  state.counts[blockIdx.x] = count + 1;
}
