// Included before the programs with which CMake and torch's CMake code ask for the GPUs.
#pragma once
#include <cuda_runtime.h>

static const int kbuild_gpus[] = {KBUILD_GPUS};

static inline cudaError_t kbuild_count(int* count) {
  *count = sizeof kbuild_gpus / sizeof *kbuild_gpus;
  return cudaSuccess;
}

static inline cudaError_t kbuild_properties(cudaDeviceProp* properties, int device) {
  *properties = cudaDeviceProp();
  properties->major = kbuild_gpus[device] / 10;
  properties->minor = kbuild_gpus[device] % 10;
  return cudaSuccess;
}

#undef cudaGetDeviceProperties
#define cudaGetDeviceCount kbuild_count
#define cudaGetDeviceProperties kbuild_properties
