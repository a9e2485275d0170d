#include "kernels.h"

#if defined(TEXT) || (defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800)
#error "this file got another kernel's flags or architecture"
#endif

__global__ void on_ampere(int* out) { *out = 80; }

int ampere_value() { return 80; }
