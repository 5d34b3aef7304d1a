// What the backward kernels for wide heads share. Each of their passes makes one gradient, and no more fits.
#pragma once
#include "backward/warp_tile.cuh"
#include "wide/rows.cuh"

static_assert(MAKES_D_Q + MAKES_D_K + MAKES_D_V == 1);
constexpr int GRADIENT_DIM = MAKES_D_V ? V_DIM : DIM;

INLINE int gradient_columns(const Params& p) { return MAKES_D_V ? p.v_dim : p.dim; }

// Where the gradient of a resident row goes.
INLINE Destination gradient_row(const Params& p, const Backward& b, const WorkItem& item, int row) {
  const Outputs outputs(p, b, item);
  const float factor = !MAKES_D_V ? full_scale(p) : Variant::drops_weights ? p.dropout_rescale : 1;
  Element* start = MAKES_D_V ? &outputs.d_v(row, 0) : &outputs.d_qk(row, 0);
  return {outputs.has(row) ? start : nullptr, factor, RAGGED && row >= outputs.end, false};
}
