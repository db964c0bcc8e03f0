#include "launch.cuh"

namespace {

__global__ void probe() {}

} // namespace

const char *adderops_cuda_probe(const void *, const void *, const adderops_runtime *runtime) {
  adderops::Launcher launcher(*runtime);
  launcher.load(probe);
  return launcher.error();
}
