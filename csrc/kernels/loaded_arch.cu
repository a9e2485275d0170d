#include "kernels/ops.h"

namespace kbuild_kernels {
namespace {

// Never launched. The driver's choice among its versions is its choice for the whole library.
__global__ void witness() {}

}  // namespace

cudaError_t loaded_arch(int* arch) {
  cudaFuncAttributes attributes = {};
  const cudaError_t error = cudaFuncGetAttributes(&attributes, witness);
  *arch = attributes.ptxVersion;
  return error;
}

}  // namespace kbuild_kernels
