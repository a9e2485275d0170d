// Describes a tensor to the copy engine (TMA).
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <initializer_list>

namespace kbuild_kernels {

struct Dimension {
  int64_t size, stride;  // In elements.
};

// `outer` starts with the rows. A copy moves 128 bytes of `box_rows` of them, swizzled as tensor cores read them. What
// lies past an edge is read as zeros and not written.
cudaError_t map_tensor(CUtensorMap* map, const void* data, int element_bytes, int64_t columns,
                       std::initializer_list<Dimension> outer, int box_rows);

}  // namespace kbuild_kernels
