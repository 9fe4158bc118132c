// The values of a map or a reduce: WIDTH adjacent elements, or one that stands for them all.
// Like sweep.cuh, it is included once for each sweep.

template <class T, int N> struct Lanes {
  static constexpr int COUNT = N;
  T at[N];
  DEVICE T operator[](int lane) const { return at[N > 1 ? lane : 0]; }
};

template <class T> DEVICE Lanes<T, 1> uniform(T value) { return {value}; }

template <class Operation, class... Arguments> DEVICE auto each(Operation operation, const Arguments&... arguments) {
  constexpr int N = ((Arguments::COUNT > 1) || ...) ? WIDTH : 1;
  Lanes<decltype(operation(arguments[0]...)), N> result;
#pragma unroll
  for (int lane = 0; lane < N; ++lane) result.at[lane] = operation(arguments[lane]...);
  return result;
}

// What a kernel knows of a tensor: the axes along which it MOVES, as bits; and whether it is DENSE
// along the vector axis, with vectors that start on ALIGNMENT bytes.
template <class ElementType, class ValueType, int MOVES, bool DENSE, int ALIGNMENT> struct Form {
  using Element = ElementType;
  using Value = ValueType;
  struct alignas(ALIGNMENT) Packet {
    Element at[WIDTH];
  };
  static constexpr bool dense = DENSE;
  static constexpr bool moves(int axis) { return MOVES >> axis & 1; }
};
template <int SLOT> struct Operand;
