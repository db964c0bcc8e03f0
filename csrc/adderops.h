/* The C interface of the native libraries, mirrored by adderops/backends/native.py.
 *
 * Every entry point takes a parameter struct, a struct of tensor addresses and a runtime, and returns NULL
 * or a static error message. The caller has checked the arguments and allocated the results. No tensor is
 * empty, and each is dense: contiguous or channels-last, independently of the others. */
#ifndef ADDEROPS_H
#define ADDEROPS_H

#include <stdint.h>

#define ADDEROPS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum adderops_dtype { ADDEROPS_FLOAT32, ADDEROPS_FLOAT64, ADDEROPS_FLOAT16, ADDEROPS_BFLOAT16 };

typedef void (*adderops_range_fn)(int64_t begin, int64_t end, void *context);

/* Where a call runs: the CPU libraries read the first two fields, the CUDA library the last two. */
typedef struct {
  /* Has the signature of torch_parallel_for. */
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, adderops_range_fn body, void *context);
  int64_t threads;
  int64_t device;
  void *stream;
} adderops_runtime;

/* A logically NCHW tensor. Strides count elements; that of a dimension of size 1 is arbitrary. */
typedef struct {
  int64_t sizes[4];
  int64_t strides[4];
} adderops_layout;

typedef struct {
  adderops_layout input, weight, output; /* a gradient has the layout of its tensor */
  int64_t stride[2];
  int64_t padding[2]; /* top and left; the output's size implies the rest */
  int64_t dilation[2];
  int64_t groups;
  int64_t dtype;  /* of the input and its gradient; beside a 16-bit input, all else is float32 */
  int64_t sign;   /* gradients: nonzero for the sign form */
  int64_t direct; /* forward: nonzero to sum abs(x - w) as written, so that equal operands give exactly 0 */
} adderops_conv;

typedef struct {
  const void *input;
  const void *weight;
  const void *operand; /* forward: the bias, or NULL; gradients: the gradient of the output */
  void *result;
} adderops_conv_tensors;

typedef const char *adderops_conv_fn(const adderops_conv *, const adderops_conv_tensors *,
                                     const adderops_runtime *);

ADDEROPS_API adderops_conv_fn adderops_adder_conv_forward;
ADDEROPS_API adderops_conv_fn adderops_adder_conv_input_grad;
ADDEROPS_API adderops_conv_fn adderops_adder_conv_weight_grad;

#ifdef __cplusplus
}
#endif

#endif
