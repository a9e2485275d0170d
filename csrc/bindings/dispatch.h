// Which GPU runs which operator, and with which kernel.
#pragma once

#include <string>
#include <string_view>

#include "kernels/attention/attention.h"
#include "kernels/gemm/gemm.h"

namespace kbuild_kernels {

// Fills in all but the stream, for the current device. The arch is 0 where the library has no code for it.
cudaError_t describe_gpu(Gpu* gpu, int device);
std::string gpu_name(int device);

// Empty where the operator runs. Otherwise it follows the GPU's name in an error.
std::string why_not(std::string_view op, int arch);

// Only where `why_not` has nothing to say.
cudaError_t run_gemm(std::string_view op, const Gemm& gemm, Gpu gpu);
cudaError_t run_attention(std::string_view op, const Attention& attention, const Allocate& allocate, Gpu gpu);

}  // namespace kbuild_kernels
