// Copies a tensor of any strides into an aligned one, converting it and filling the padding with zeros.
// A thread writes WIDTH adjacent elements of the axis VECTOR_AXIS. Axis 0 runs fastest over the threads.
#pragma once

extern "C" __global__ void __launch_bounds__(THREADS) copy(const __grid_constant__ Params p) {
  wait_for_previous_kernel();
  u64 rest = u64(blockIdx.x) * THREADS + threadIdx.x;
  i64 from = 0, to = 0;
  int along = 0;
  bool inside = true;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    const auto [quotient, remainder] =
        rest >> 31 ? Divisor::Result{int(rest / p.extents[axis].value), int(rest % p.extents[axis].value)}
                   : p.extents[axis].divide(rest);
    rest = u32(quotient);
    const int index = remainder * (axis == VECTOR_AXIS ? WIDTH : 1), source_index = index - p.before[axis];
    from += source_index * p.source_strides[axis];
    to += index * p.target_strides[axis];
    if (axis == VECTOR_AXIS) along = source_index;
    else inside &= u32(source_index) < u32(p.source_extents[axis]);
  }
  if (rest) return;

  const Source* source = static_cast<const Source*>(p.source) + from;
  Vector<Target, WIDTH> values = {};
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    if (inside && u32(along + i) < u32(p.source_extents[VECTOR_AXIS]))
      values.at[i] = convert<Target>(source[i * p.source_strides[VECTOR_AXIS]]);
  *reinterpret_cast<Vector<Target, WIDTH>*>(static_cast<Target*>(p.target) + to) = values;
}
