// Copies into shared memory that pass no register, words that blocks exchange, and tensor-core products.
#pragma once

#include "core/portable.h"

namespace moesaic::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Tells L2 which lines to give up first.
enum class Reuse { Soon, Never };

template <Reuse kReuse>
__device__ __forceinline__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (kReuse == Reuse::Never) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Copies 16 bytes past L1, or writes 16 zeros if `present` is false.
template <Reuse kReuse = Reuse::Never>
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool present = true) {
  // The mask changes no address. It keeps ptxas 13.0 from moving a term of it to a uniform register, which
  // together with a cache hint it encodes wrongly (as desc[UR1], an odd register for a pair).
  const uint32_t address = shared_address(shared) & 0xfffff0U;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(global),
               "r"(present ? 16 : 0), "l"(cache_policy<kReuse>())
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still under way.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// These two store only if `wanted`, without the branch that would cut the compiler's schedule in two.
__device__ __forceinline__ void store_if(bool wanted, void* global, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2,%3,%4,%5}; }" ::"r"(
                   uint32_t{wanted}),
               "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
// Whole words, past L1, in no order with any other access.
__device__ __forceinline__ void store_relaxed_if(bool wanted, uint64_t* to, uint64_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.u64 [%1], %2; }" ::"r"(
                   uint32_t{wanted}),
               "l"(to), "l"(word));
}
__device__ __forceinline__ uint64_t load_relaxed(const uint64_t* from) {
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(from));
  return word;
}

__device__ __forceinline__ uint32_t load_acquiring(const uint32_t* from) {
  uint32_t word;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

// c += a b, for a of 16 x 16 and b of 16 x 8 bfloat16. Lane 4g + q holds rows g and g + 8 of a and c, and
// column g of b.
__device__ __forceinline__ void mma_bfloat16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 x 8 matrices of 16-bit values from shared memory, a pair of each to a lane. Lane 8m + r names row r
// of matrix m.
template <bool kTransposed>
__device__ __forceinline__ void load_matrices(uint32_t (&m)[4], const void* row) {
  const uint32_t address = shared_address(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address));
  }
}

// Transposes the 8 x 8 matrix of 16-bit values that a warp holds, a pair to a lane.
__device__ __forceinline__ uint32_t transpose_8x8(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

}  // namespace moesaic::cuda
