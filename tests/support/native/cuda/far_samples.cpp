// Checks 64-bit offsets without gigabytes of data: a convolution entry point is given tensors whose samples
// lie more than 2^32 elements apart, in address space that is mapped only where they are.
#include <sys/mman.h>

#include <cstring>

#include "adderops.h"

namespace {

class FarCopy {
public:
  static constexpr int64_t kStride = (int64_t{1} << 32) + 4096;

  FarCopy(const void *tensor, const adderops_layout &layout)
      : near_(static_cast<float *>(const_cast<void *>(tensor))), samples_(layout.sizes[0]),
        size_(layout.sizes[1] * layout.sizes[2] * layout.sizes[3]),
        far_(static_cast<float *>(
            mmap(nullptr, samples_ * kStride * 4, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
    for (int64_t n = 0; n < samples_; ++n) {
      mprotect(far_ + n * kStride, size_ * 4, PROT_READ | PROT_WRITE);
      std::memcpy(far_ + n * kStride, near_ + n * size_, size_ * 4);
    }
  }

  ~FarCopy() {
    for (int64_t n = 0; n < samples_; ++n)
      std::memcpy(near_ + n * size_, far_ + n * kStride, size_ * 4);
    munmap(far_, samples_ * kStride * 4);
  }

  float *data() const { return far_; }

private:
  float *const near_;
  const int64_t samples_, size_;
  float *const far_;
};

using Runtime = const adderops_runtime *;
using Tensors = const adderops_cuda_conv_tensors *;

// The layers must be too small for their reductions to be split, which takes a dense result.
const char *call(adderops_cuda_conv_fn *entry, adderops_conv conv, adderops_conv_tensors tensors,
                 Runtime runtime) {
  const FarCopy input(tensors.input, conv.input);
  tensors.input = input.data();
  conv.input.strides[0] = conv.output.strides[0] = FarCopy::kStride;
  const adderops_cuda_conv_tensors all{tensors, {}, nullptr};
  return entry(&conv, &all, runtime);
}

} // namespace

extern "C" {

ADDEROPS_API const char *far_adderops_cuda_conv_forward(const adderops_conv *conv, Tensors all,
                                                        Runtime runtime) {
  const adderops_conv_tensors &t = all->conv;
  const FarCopy output(t.result, conv->output);
  return call(adderops_cuda_conv_forward, *conv, {t.input, t.weight, t.operand, output.data()}, runtime);
}

ADDEROPS_API const char *far_adderops_cuda_conv_input_grad(const adderops_conv *conv, Tensors all,
                                                           Runtime runtime) {
  const adderops_conv_tensors &t = all->conv;
  const FarCopy grad(t.operand, conv->output), result(t.result, conv->input);
  return call(adderops_cuda_conv_input_grad, *conv, {t.input, t.weight, grad.data(), result.data()}, runtime);
}

ADDEROPS_API const char *far_adderops_cuda_conv_sign_weight_grad(const adderops_conv *conv, Tensors all,
                                                                 Runtime runtime) {
  const adderops_conv_tensors &t = all->conv;
  const FarCopy grad(t.operand, conv->output);
  return call(adderops_cuda_conv_sign_weight_grad, *conv, {t.input, t.weight, grad.data(), t.result},
              runtime);
}
}
