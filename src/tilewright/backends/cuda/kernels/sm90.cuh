// Hopper's barriers, clusters, TMA and wgmma, an instruction to a function.
// Plain barriers work from compute capability 8.0 on. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

DEVICE bool elect_one() {
#if __CUDA_ARCH__ < 900
  return threadIdx.x % 32 == 0;
#else
  u32 elected;
  asm volatile("{\n\t.reg .pred p;\n\telect.sync _|p, 0xffffffff;\n\tselp.u32 %0, 1, 0, p;\n\t}" : "=r"(elected));
  return elected;
#endif
}

template <int REGISTERS> DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}
template <int REGISTERS> DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

// Among one warpgroup's threads. Barrier 0 is the whole block's.
DEVICE void sync_warpgroup(int warpgroup) { asm volatile("bar.sync %0, 128;" : : "r"(1 + warpgroup) : "memory"); }

// Global memory that other blocks of this launch read or write, past L1.
namespace l2 {
DEVICE void store(float4* to, const void* words) {
  const f32* values = static_cast<const f32*>(words);
  asm volatile("st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
               : "memory");
}
DEVICE void load(const float4* from, void* words) {
  f32* values = static_cast<f32*>(words);
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "l"(from)
               : "memory");
}
DEVICE void release(u64* flag, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}
DEVICE u64 acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
}  // namespace l2

namespace cluster {
// The same address in another block's shared memory.
DEVICE u32 at_rank(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores four words in another block, and counts their bytes on a barrier there.
DEVICE void send(u32 address, u32 barrier, u32 rank, const void* words) {
  const f32* values = static_cast<const f32*>(words);
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
               :
               : "r"(at_rank(address, rank)), "r"(at_rank(barrier, rank)), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3])
               : "memory");
}
}  // namespace cluster

#if __CUDA_ARCH__ < 900
#define WAIT_FOR_PHASE "mbarrier.test_wait"
#else
#define WAIT_FOR_PHASE "mbarrier.try_wait"  // which may sleep
#endif

struct Barrier {
  u32 address;

  // Sets up this barrier and those after it. A whole warp calls this.
  template <int COUNT> DEVICE void init(u32 arrivals) const {
    if (elect_one())
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address + 8 * i), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory"); }
  DEVICE void arrive_at_rank(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" : : "r"(cluster::at_rank(address, rank)) : "memory");
  }
  // This thread arrives once all its cp.asyncs have landed.
  DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(address) : "memory");
  }
  DEVICE void expect(u32 bytes) const {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(address), "r"(bytes) : "memory");
  }
  // Returns once the phase of this parity is over. On a new barrier, parity 1 is over already.
  DEVICE void wait(u32 parity) const {
    asm volatile("{\n\t.reg .pred over;\nAGAIN:\n\t"
                 WAIT_FOR_PHASE ".parity.shared::cta.b64 over, [%0], %1;\n\t@!over bra AGAIN;\n\t}"
                 :
                 : "r"(address), "r"(parity)
                 : "memory");
  }
};

// No thread of the cluster may signal a barrier before it exists. All threads offer, and then either await or exit.
template <int CLUSTER> DEVICE void offer_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
template <int CLUSTER> DEVICE void await_barriers() {
  if constexpr (CLUSTER > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
  else asm volatile("barrier.sync 0;" ::: "memory");
}
template <int CLUSTER> DEVICE void publish_barriers() {
  offer_barriers<CLUSTER>();
  await_barriers<CLUSTER>();
}

// Coordinates go fastest axis first. Past a tensor's edge, loads give zeros and stores are dropped.
namespace tma {
constexpr u64 EVICT_NORMAL = 1ull << 60;  // a policy says how soon lines should leave L2

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map) : "memory"); }

DEVICE void prefetch(const TensorMap& map, int4 at, u64 policy = EVICT_NORMAL) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
               : "memory");
}

DEVICE void load(u32 to, Barrier landed, const TensorMap& map, int4 at, u64 policy = EVICT_NORMAL) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%2, {%3, %4, %5, %6}], [%1], %7;"
               :
               : "r"(to), "r"(landed.address), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
               : "memory");
}

DEVICE void multicast(u32 to, Barrier landed, const TensorMap& map, int4 at, u16 ranks, u64 policy = EVICT_NORMAL) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%2, {%3, %4, %5, %6}], [%1], %7, %8;"
               :
               : "r"(to), "r"(landed.address), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(ranks),
                 "l"(policy)
               : "memory");
}

// Pixels from `at` on, each displaced by one tap of the filter.
DEVICE void gather(u32 to, Barrier landed, const TensorMap& map, int4 at, u16 dx, u16 dy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8};"
               :
               : "r"(to), "r"(landed.address), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(dx), "h"(dy)
               : "memory");
}

DEVICE void gather_multicast(u32 to, Barrier landed, const TensorMap& map, int4 at, u16 dx, u16 dy, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%2, {%3, %4, %5, %6}], [%1], {%7, %8}, %9;"
               :
               : "r"(to), "r"(landed.address), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(dx), "h"(dy),
                 "h"(ranks)
               : "memory");
}

DEVICE void store(u32 from, const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               :
               : "r"(from), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but this thread's last PENDING commits have left shared memory.
template <int PENDING> DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// Makes this thread's writes to shared memory visible to TMA.
DEVICE void fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
}  // namespace tma

namespace wgmma {
DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
}

// Stops the compiler from moving uses of the sums across this point, which would serialise the wgmmas.
template <int ROWS, int COLUMNS> DEVICE void pin(f32 (&acc)[ROWS][COLUMNS]) {
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) asm volatile("" : "+f"(acc[i / COLUMNS][i % COLUMNS])::"memory");
}
template <int ROWS, int COLUMNS> DEVICE void pin(i32 (&acc)[ROWS][COLUMNS]) {
#pragma unroll
  for (int i = 0; i < ROWS * COLUMNS; ++i) asm volatile("" : "+r"(acc[i / COLUMNS][i % COLUMNS])::"memory");
}
}  // namespace wgmma
