// Lets clang-tidy read the Hopper kernels, which no host source includes. It declares what NVRTC provides by itself.
#define __CUDACC__
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

#include <__clang_cuda_builtin_vars.h>

#include <cstdint>

#pragma clang force_cuda_host_device begin
unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
float __fadd_rn(float, float);
float __fdiv_rn(float, float);
float __frcp_rn(float);
float fabsf(float);
unsigned __ballot_sync(unsigned, int);
int __popc(unsigned);
void __syncwarp();
unsigned __shfl_sync(unsigned, unsigned, int);
unsigned __shfl_xor_sync(unsigned, unsigned, int);
unsigned __reduce_max_sync(unsigned, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __vmaxu2(unsigned, unsigned);
unsigned __vcmpeq2(unsigned, unsigned);
unsigned __vabsdiffu4(unsigned, unsigned);
int atomicAdd(int*, int);
unsigned atomicMax(unsigned*, unsigned);
float __fmaf_rn(float, float, float);
float __fmul_rn(float, float);
float __fdividef(float, float);
struct Extent {
  unsigned x;
};
unsigned __clusterRelativeBlockRank();
Extent __clusterIdx();
Extent __clusterGridDimInClusters();
__attribute__((const)) unsigned __isGlobal(const void*);
std::size_t __cvta_generic_to_shared(const void*);
void* __cvta_shared_to_generic(std::size_t);

#include "kernels/hopper/grouped.cuh"
#include "kernels/hopper/ranged.cuh"
#include "kernels/hopper/stream.cuh"
#include "kernels/hopper/tiled.cuh"
#pragma clang force_cuda_host_device end
