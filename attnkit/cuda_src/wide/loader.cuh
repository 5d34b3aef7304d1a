// Wide heads on Hopper: the loader warpgroup.
// Macro: USES_TMA, false for gathered keys, for the arrays and page sizes that TMA refuses, and for 8-bit caches.
#pragma once
#include "hopper/loaders.cuh"
#include "wide/pipelines.cuh"

// One head of an input, both as TMA addresses it and as a matrix.
template <class Matrix> struct HeadSource {
  const ptx::TensorMap& map;
  RowRange range;
  Matrix matrix;
  int columns;
  int sure_columns;  // a constant that is no more than those, so that most copies need no test
};
template <class Matrix> HeadSource(const ptx::TensorMap&, RowRange, Matrix, int, int) -> HeadSource<Matrix>;

#if USES_TMA
#include "wide/tma_loader.cuh"
#else
#include "wide/gather_loader.cuh"
#endif
