#include "kernels/ptx/tensor_map.h"

namespace kbuild_kernels {
namespace {

// Not linked, so that the library loads where there is no driver.
auto* find_encoder() {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr);
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

}  // namespace

cudaError_t map_tensor(CUtensorMap* map, const void* data, int element_bytes, int64_t columns,
                       std::initializer_list<Dimension> outer, int box_rows) {
  static auto* const encoder = find_encoder();
  if (!encoder) return cudaErrorCallRequiresNewerDriver;
  cuuint64_t sizes[5] = {cuuint64_t(columns)}, strides[4] = {};
  int rank = 1;
  for (const Dimension dimension : outer) {
    strides[rank - 1] = dimension.stride * element_bytes;
    sizes[rank++] = dimension.size;
  }
  const cuuint32_t box[] = {128u / element_bytes, cuuint32_t(box_rows), 1, 1, 1}, every_element[] = {1, 1, 1, 1, 1};
  // A new thread has no context until the runtime gives it one.
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (const cudaError_t error = cudaSetDevice(device)) return error;
  const CUresult result =
      encoder(map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
              const_cast<void*>(data), sizes, strides, box, every_element, CU_TENSOR_MAP_INTERLEAVE_NONE,
              CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace kbuild_kernels
