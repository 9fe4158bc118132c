// Repacks a tensor of any strides into an aligned one, converting it and filling the padding with zeros.
//
// The target is cut into bundles: BUNDLE adjacent vectors of WIDTH elements along VECTOR_AXIS. Bundles are numbered
// in the source's order, axis 0 fastest. To transpose, adjacent threads read the same vector of adjacent bundles,
// and then trade through shared memory, so that they write adjacent vectors of one.
#pragma once

constexpr int BUNDLES = THREADS / BUNDLE;  // of a block

struct Place {
  i64 from = 0, to = 0;
  int along = 0;  // the source's index on VECTOR_AXIS
  bool in_source = true, in_target = true;

  DEVICE Place(const Params& p, int bundle, int member) {
    u64 rest = u64(blockIdx.x) * BUNDLES + bundle;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const auto [quotient, remainder] =
          rest >> 31 ? Divisor::Result{int(rest / p.extents[axis].value), int(rest % p.extents[axis].value)}
                     : p.extents[axis].divide(rest);
      rest = u32(quotient);
      const int index = axis == VECTOR_AXIS ? (remainder * BUNDLE + member) * WIDTH : remainder;
      const int source_index = index - p.before[axis];
      from += source_index * p.source_strides[axis];
      to += index * p.target_strides[axis];
      if (axis == VECTOR_AXIS) along = source_index, in_target = index < p.length;
      else in_source &= u32(source_index) < u32(p.source_extents[axis]);
    }
    if (rest) in_source = in_target = false;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) copy(const __grid_constant__ Params p) {
  const Place read(p, threadIdx.x % BUNDLES, threadIdx.x / BUNDLES),
      written(p, threadIdx.x / BUNDLE, threadIdx.x % BUNDLE);
  const Source* source = static_cast<const Source*>(p.source) + read.from;
  wait_for_previous_kernel();

  Vector<Target, WIDTH> values = {};
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    if (read.in_source && u32(read.along + i) < u32(p.source_extents[VECTOR_AXIS]))
      values.at[i] = convert<Target>(source[i * p.source_strides[VECTOR_AXIS]]);
  if constexpr (BUNDLE > 1) {
    __shared__ Vector<Target, WIDTH> traded[BUNDLE][BUNDLES + 1];  // an odd pitch spreads a column over the banks
    traded[threadIdx.x / BUNDLES][threadIdx.x % BUNDLES] = values;
    __syncthreads();
    values = traded[threadIdx.x % BUNDLE][threadIdx.x / BUNDLE];
  }
  if (written.in_target)
    *reinterpret_cast<Vector<Target, WIDTH>*>(static_cast<Target*>(p.target) + written.to) = values;
}
