// Included before every CUDA source. nvcc names a file's internal symbols after its first external
// definition, and where there is none, after the process id.
#pragma once
__attribute__((visibility("hidden"))) char KBUILD_UNIT = 1;
