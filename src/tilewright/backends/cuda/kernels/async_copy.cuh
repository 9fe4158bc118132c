// cp.async: 16-byte pieces from global memory to shared memory. What is not read arrives as zeros.
#pragma once

DEVICE void copy_piece(u32 to, const void* from, bool wanted) {
  asm volatile(
      "{\n\t.reg .pred skip;\n\tsetp.eq.u32 skip, %2, 0;\n\tcp.async.cg.shared.global [%0], [%1], 16, skip;\n\t}"
      :
      : "r"(to), "l"(from), "r"(u32(wanted))
      : "memory");
}

// This costs more than the predicate above.
DEVICE void copy_bytes_of_piece(u32 to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(bytes) : "memory");
}

DEVICE void copy_word(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"(to), "l"(from) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING commits have landed.
template <int PENDING> DEVICE void wait_for_own_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// The same, for the whole block.
template <int PENDING> DEVICE void wait_for_copies() {
  wait_for_own_copies<PENDING>();
  __syncthreads();
}
