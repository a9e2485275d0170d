// Stands in for CUDA's driver, and with -DCUPTI for CUPTI, on a machine that has no GPU.
// FAKE_CUDA=broken makes cuInit fail, and FAKE_CUDA=idle makes it seem that no process has made a context.
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifndef CUPTI

void (*on_launch)(const char* name);
static int memory, initialised;

static int is(const char* state) { return getenv("FAKE_CUDA") && !strcmp(getenv("FAKE_CUDA"), state); }
int cuInit() { initialised = 1; return is("broken") ? 803 : 0; }
int cuGetErrorName(int error, const char** name) { *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return initialised ? 0 : 3; }
int cuDevicePrimaryCtxGetState(int device, int* flags, int* active) { *active = !is("idle"); return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuCtxGetCurrent() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuMemAlloc_v2() { return 0; }
int cuModuleLoadData() { return 0; }
// A kernel's handle is its name, so a test launches one with cuLaunchKernel(b"NAME").
int cuModuleGetFunction(char** kernel, void* module, const char* name) { *kernel = strdup(name); return 0; }
int cuLaunchKernel(const char* kernel) {
  if (on_launch) on_launch(kernel);
  initialised = 1;
  memory = 42;
  return 0;
}
int cuMemcpyDtoH_v2(int* out) { *out = memory; return 0; }

#else

typedef struct { int kind; char unread[100]; char* name; } Record;
static void (*request)(Record** buffer, size_t* size, size_t* most);
static void (*complete)(void* context, int stream, Record* buffer, size_t size, size_t used);
static Record* buffer;
static size_t size, count;

static void record(const char* name) {
  size_t most;
  if (!buffer) request(&buffer, &size, &most);
  buffer[count++] = (Record){.kind = 10, .name = strdup(name)};
}
static int observe(void (*observer)(const char*)) {
  *(void**)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "on_launch") = observer;
  return 0;
}
int cuptiActivitySetAttribute() { return 0; }
int cuptiActivityRegisterCallbacks(void* first, void* second) { request = first; complete = second; return 0; }
int cuptiActivityEnable() { return observe(record); }
int cuptiFinalize() { return observe(0); }
int cuptiActivityDisable() { return observe(0); }
// As with the real one, nothing is delivered before it is asked for.
int cuptiActivityFlushAll() {
  if (buffer) complete(0, 0, buffer, size, count * sizeof(Record));
  buffer = 0;
  count = 0;
  return 0;
}
int cuptiActivityGetNextRecord(Record* first, size_t used, Record** current) {
  *current = *current ? *current + 1 : first;
  return *current - first < used / sizeof(Record) ? 0 : 12;
}

#endif
