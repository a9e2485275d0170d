// Describes a matrix to the copy engine (TMA).
#pragma once

#include <cuda.h>

#include "kernels/gemm/gemm.h"

namespace kbuild_kernels {

// A copy moves `box_rows` rows of kStep bytes, swizzled as tensor cores read them. What lies past an edge is
// read as zeros and not written.
cudaError_t map_operand(CUtensorMap* map, const Operand& operand, int rows, int k, int box_rows);
cudaError_t map_output(CUtensorMap* map, const Gemm& gemm, int box_rows);

}  // namespace kbuild_kernels
