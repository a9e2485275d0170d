#include "kernels/gemm/tensor_map.h"

namespace kbuild_kernels {
namespace {

// Not linked, so that the library loads where there is no driver.
auto* find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

cudaError_t encode(CUtensorMap* map, const void* data, uint32_t element, uint64_t rows, uint64_t columns,
                   uint64_t stride, uint32_t box_rows) {
  static auto* const encoder = find_encoder();
  if (!encoder) return cudaErrorCallRequiresNewerDriver;
  const cuuint64_t sizes[] = {columns, rows}, strides[] = {stride * element};
  const cuuint32_t box[] = {kStep / element, box_rows}, every_element[] = {1, 1};
  // A new thread has no context until the runtime gives it one.
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  const CUresult result =
      encoder(map, element == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2,
              const_cast<void*>(data), sizes, strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace

cudaError_t map_operand(CUtensorMap* map, const Operand& operand, int rows, int k, int box_rows) {
  return encode(map, operand.data, 1, rows, k, operand.stride, box_rows);
}

cudaError_t map_output(CUtensorMap* map, const Gemm& gemm, int box_rows) {
  return encode(map, gemm.out, 2, gemm.m, gemm.n, gemm.n, box_rows);
}

}  // namespace kbuild_kernels
