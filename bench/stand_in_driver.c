// A libcuda.so.1 for machines without a GPU. It has what Triton's launcher calls, and runs nothing.
#include <stdint.h>
#include <string.h>

// The start of CUlaunchConfig.
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
} Config;

// If set, this sees every launch. Each parameter is the address of an argument.
void (*observer)(const char *kernel, unsigned programs, void *stream, void **parameters);

int cuLaunchKernelEx(const Config *config, const char *kernel, void **parameters, void **extra) {
  if (observer)
    observer(kernel, config->grid[0], config->stream, parameters);
  return 0;
}

// A kernel's handle is its name.
int cuModuleGetFunction(char **kernel, void *module, const char *name) {
  *kernel = strdup(name);
  return 0;
}

int cuModuleLoadData(void **module, const void *image) {
  *module = &observer;
  return 0;
}

int cuCtxGetCurrent(void **context) {
  *context = &observer;
  return 0;
}

// Host memory passes for the device's.
int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t address) {
  *on_device = address;
  return 0;
}

// Triton asks only to check that a kernel fits, so each limit is generous.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = 48 << 10;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *kernel) {
  *value = 1024;
  return 0;
}

#define SUCCEEDS(name)                                                                                       \
  int name(void) { return 0; }

SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
