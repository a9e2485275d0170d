// Preloaded, this stands in for the calls of CUDA's runtime and driver through which TVM launches a kernel.
// It prints each launch of a kernel that takes two pointers and a number.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct { uint32_t magic; uint16_t version, header_size; uint64_t size; } Fatbin;

int cudaSetDevice() { return 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
int cudaPeekAtLastError() { return 0; }
int cuModuleUnload() { return 0; }
// A module's handle is its code, and a kernel's is its name. The code must be a fatbin that holds that name.
int cuModuleLoadData(const Fatbin** module, const Fatbin* code) {
  *module = code;
  return code->magic == 0xBA55ED50 ? 0 : 200;
}
int cuModuleGetFunction(char** kernel, const Fatbin* module, const char* name) {
  *kernel = strdup(name);
  return memmem(module, module->header_size + module->size, name, strlen(name) + 1) ? 0 : 500;
}
int cuLaunchKernel(const char* kernel, unsigned grid, unsigned grid_y, unsigned grid_z, unsigned block,
                   unsigned block_y, unsigned block_z, unsigned shared, void* stream, void** args) {
  printf("{\"kernel\": \"%s\", \"grid\": %u, \"block\": %u, \"pointers\": [%lu, %lu], \"number\": %d}\n", kernel, grid,
         block, *(uintptr_t*)args[0], *(uintptr_t*)args[1], *(int*)args[2]);
  return fflush(stdout);
}
