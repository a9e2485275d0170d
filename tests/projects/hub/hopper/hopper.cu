#include <cutlass/util/release.h>

#include "kernels.h"
#include "offset.h"

__global__ void on_hopper() { asm volatile("wgmma.fence.sync.aligned;"); }

int hopper_value() { return HOPPER_OFFSET + CUTLASS_RELEASE; }
