// The header for a kernel of your own that declares `tma = true`. Such a kernel also gets a tensor map of each input:
//
//   extern "C" __global__ __launch_bounds__(THREADS) void forward(const Params p,
//       const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k_map,
//       const __grid_constant__ TensorMap v_map)
//
// A map's axes are (column, row, head, batch). Its box is 128 bytes of BLOCK_Q or BLOCK_KV rows, with the 128-byte
// swizzle. What lies outside the array reads as 0.
#pragma once
#include "attnkit.cuh"
#include "ptx/sync.cuh"
#include "ptx/tma.cuh"

using ptx::TensorMap;
