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
  int64_t dtype;      /* of the input and its gradient; beside a 16-bit input, all else is float32 */
  int64_t sign;       /* gradients: nonzero for the sign form */
  int64_t activation; /* of a fused forward pass */
} adderops_conv;

typedef struct {
  const void *input;
  const void *weight;
  const void *operand; /* forward: the bias, or NULL; gradients: the gradient of the output */
  void *result;
} adderops_conv_tensors;

typedef const char *adderops_conv_fn(const adderops_conv *, const adderops_conv_tensors *,
                                     const adderops_runtime *);

/* CPU only. */
ADDEROPS_API adderops_conv_fn adderops_adder_conv_forward;
ADDEROPS_API adderops_conv_fn adderops_adder_conv_input_grad;
ADDEROPS_API adderops_conv_fn adderops_adder_conv_weight_grad;
/* Sum abs(x - w) as written, so that equal operands give exactly 0. */
ADDEROPS_API adderops_conv_fn adderops_adder_conv_distance;

/* CPU only: a hint for a tensor that is about to be filled. */
ADDEROPS_API const char *adderops_prefer_huge_pages(const int64_t *bytes, void *const *tensor,
                                                    const adderops_runtime *);

/* CUDA only: fails if the library cannot run on the runtime's device. Like every CUDA entry point, it leaves
 * that device current. */
ADDEROPS_API const char *adderops_cuda_probe(const void *, const void *, const adderops_runtime *);

enum adderops_activation {
  ADDEROPS_IDENTITY,
  ADDEROPS_RELU,
  ADDEROPS_RELU6,
  ADDEROPS_SILU,
  ADDEROPS_HARDSWISH
};

/* A fused adder layer: activation(forward * scale + shift + residual). The result has the input's dtype. */

typedef struct {
  const void *scale, *shift; /* of each output channel */
  const void *residual;      /* laid out as the result, or NULL */
} adderops_epilogue;

typedef struct {
  adderops_conv_tensors conv;
  adderops_epilogue epilogue;
} adderops_fused_conv_tensors;

/* CPU only. */
ADDEROPS_API const char *adderops_fused_adder_conv_forward(const adderops_conv *,
                                                           const adderops_fused_conv_tensors *,
                                                           const adderops_runtime *);

/* Adder convolution in the CUDA library. */

typedef struct {
  adderops_conv_tensors conv;
  adderops_epilogue epilogue; /* all NULL, but in a fused forward pass */
  void *workspace;
} adderops_cuda_conv_tensors;

typedef const char *adderops_cuda_conv_fn(const adderops_conv *, const adderops_cuda_conv_tensors *,
                                          const adderops_runtime *);

ADDEROPS_API adderops_cuda_conv_fn adderops_cuda_conv_forward;
ADDEROPS_API adderops_cuda_conv_fn adderops_cuda_conv_input_grad;
ADDEROPS_API adderops_cuda_conv_fn adderops_cuda_conv_sign_weight_grad;

typedef struct {
  int64_t *bytes; /* on the host: one size for each pass */
} adderops_workspace_tensors;

/* The sizes of the workspace of those three, on the runtime's device. */
ADDEROPS_API const char *adderops_cuda_conv_workspace(const adderops_conv *,
                                                      const adderops_workspace_tensors *,
                                                      const adderops_runtime *);

/* CUDA only: the kernels around cuDNN's weight gradient, which adderops/backends/convolution_weight_grad.py
 * defines. */

typedef struct {
  adderops_layout input, grad, centred; /* the input need not be dense */
  int64_t padding[2];
  int64_t dtype; /* of the input */
} adderops_centring;

typedef struct {
  const void *input, *grad;
  void *centred, *summary;
} adderops_centring_tensors;

typedef struct {
  adderops_centring centring;
  adderops_layout products, weight;
} adderops_correction;

typedef struct {
  const void *products, *weight, *summary;
  void *result;
} adderops_correction_tensors;

/* The size of the summary. */
ADDEROPS_API const char *adderops_cuda_centre_workspace(const adderops_centring *,
                                                        const adderops_workspace_tensors *,
                                                        const adderops_runtime *);
ADDEROPS_API const char *adderops_cuda_centre(const adderops_centring *, const adderops_centring_tensors *,
                                              const adderops_runtime *);
ADDEROPS_API const char *adderops_cuda_correct(const adderops_correction *,
                                               const adderops_correction_tensors *, const adderops_runtime *);

/* The Ghost operator, which adderops/backends/ghost_interface.py defines. */

typedef struct {
  double momentum;
  int64_t samples, pixel_step;
  double noise_per_scatter, drift_per_variance;
} adderops_tracking;

typedef struct {
  int64_t input[4], output[4]; /* NCHW sizes */
  int64_t multiplier;          /* cheap channels for each input channel; 0 without a weight */
  int64_t kernel[2];
  int64_t stride;
  int64_t keep; /* nonzero if the output starts with the primary half */
  int64_t activation;
  int64_t channels_last;       /* of every map */
  int64_t dtype;               /* of every map; beside 16-bit maps, all else is float32 */
  int64_t batch_statistics[2]; /* of the first and the second norm */
  double eps[2];
  adderops_tracking tracking[2];
} adderops_ghost;

/* Each may be NULL, mean and var together. With batch statistics the forward pass writes those two. */
typedef struct {
  const void *weight, *bias;
  void *mean, *var;
} adderops_norm;

typedef struct {
  void *weight, *bias; /* both or neither NULL */
} adderops_norm_grad;

/* Without a mean, the forward pass updates nothing. The count may be NULL. */
typedef struct {
  float *mean, *var;
  int64_t *count;
} adderops_running;

typedef struct {
  const void *input, *weight, *residual;
  void *output; /* backward: the output's gradient */
  adderops_norm norm[2];
  void *input_grad, *weight_grad;
  adderops_norm_grad norm_grad[2];
  /* On the CPU: float32 maps like the input, for the backward pass of 16-bit maps that has a weight and the
   * first norm's batch statistics. Otherwise NULL there. */
  void *workspace;
  adderops_running running[2];
} adderops_ghost_tensors;

typedef const char *adderops_ghost_fn(const adderops_ghost *, const adderops_ghost_tensors *,
                                      const adderops_runtime *);

ADDEROPS_API adderops_ghost_fn adderops_ghost_forward;
ADDEROPS_API adderops_ghost_fn adderops_ghost_backward;

/* CUDA only: the sizes of the workspace of the forward and the backward pass, for any device. */
ADDEROPS_API const char *adderops_ghost_workspace(const adderops_ghost *, const adderops_workspace_tensors *,
                                                  const adderops_runtime *);

/* The forward pass of a 1x1 convolution and the Ghost operator, without batch statistics. CPU only. */

typedef struct {
  adderops_ghost ghost;          /* its input is the convolution's output */
  int64_t channels, input_dtype; /* of the convolution's input, which is computed in the same type */
} adderops_ghost_module;

typedef struct {
  adderops_ghost_tensors ghost; /* its input is the convolution's input */
  const void *conv;
} adderops_ghost_module_tensors;

ADDEROPS_API const char *adderops_ghost_module_forward(const adderops_ghost_module *,
                                                       const adderops_ghost_module_tensors *,
                                                       const adderops_runtime *);

/* The products of adderops/ops/ghost/pointwise.py. CPU only. */

typedef struct {
  int64_t batch, pixels, in, out;
  int64_t channels_last, dtype; /* of all maps */
  int64_t weight_strides[2];    /* forward: by output and by input channel. One of them is 1 */
} adderops_pointwise;

typedef struct {
  const void *input;
  const void *operand; /* the weight, the gates or the second maps */
  void *result;
} adderops_pointwise_tensors;

typedef const char *adderops_pointwise_fn(const adderops_pointwise *, const adderops_pointwise_tensors *,
                                          const adderops_runtime *);

ADDEROPS_API adderops_pointwise_fn adderops_pointwise_forward;
ADDEROPS_API adderops_pointwise_fn adderops_pointwise_weight_grad;

typedef struct {
  int64_t batch, channels, maps[2], gates[2]; /* heights and widths */
  int64_t channels_last, dtype;
} adderops_gating;

typedef const char *adderops_gating_fn(const adderops_gating *, const adderops_pointwise_tensors *,
                                       const adderops_runtime *);

ADDEROPS_API adderops_gating_fn adderops_channel_scale;
ADDEROPS_API adderops_gating_fn adderops_channel_dot;

/* Quantized adder convolution, which adderops/backends/quantized_interface.py defines. The dtype is that of
 * the input, the residual and a scaled output. */

typedef struct {
  const uint8_t *weight;
  uint8_t *packed; /* its contents depend on the library; NULL to ask for its size */
  int64_t *bytes;
} adderops_quantized_pack_tensors;

typedef struct {
  const uint8_t *packed;
  const float *grid, *bias, *scale, *shift; /* without the last three, the output is the int32 sums */
} adderops_quantized_weights;

typedef struct {
  adderops_quantized_weights weights;
  const void *input, *residual; /* the residual has the output's layout, or is NULL */
  void *output;
} adderops_quantized_tensors;

ADDEROPS_API const char *adderops_quantized_pack(const adderops_conv *,
                                                 const adderops_quantized_pack_tensors *,
                                                 const adderops_runtime *);
ADDEROPS_API const char *adderops_quantized_forward(const adderops_conv *, const adderops_quantized_tensors *,
                                                    const adderops_runtime *);

/* Plans, which adderops/plan/steps.py defines and adderops/backends/cpu/executor.py lays out. CPU only. */

enum adderops_plan_kind {
  ADDEROPS_PLAN_CONV,
  ADDEROPS_PLAN_ADDER,
  ADDEROPS_PLAN_QUANTIZED,
  ADDEROPS_PLAN_GHOST,
  ADDEROPS_PLAN_ELEMENTWISE,
  ADDEROPS_PLAN_GATE,
  ADDEROPS_PLAN_MAX_POOL,
  ADDEROPS_PLAN_MEAN_POOL,
  ADDEROPS_PLAN_RESIZE,
  ADDEROPS_PLAN_FLATTEN,
  ADDEROPS_PLAN_COPY /* does nothing if the source lies where the target does */
};

/* Further activations, for elementwise steps and gates. */
enum adderops_gate { ADDEROPS_SIGMOID = ADDEROPS_HARDSWISH + 1, ADDEROPS_HARDSIGMOID };

/* A step is the same for every shape of input. */
typedef struct {
  int64_t kind, activation;
  int64_t source, other, target; /* indices of values. The other is the residual, the gates or -1 */
  int64_t kernel[2];             /* zeros for a pool of whole maps */
  int64_t stride[2], padding[4], dilation[2];
  int64_t groups, count_include_pad;
  int64_t multiplier, cheap_kernel[2]; /* of a Ghost step */
  adderops_layout weight;
} adderops_plan_step;

/* Each is dense, or NULL if the step has none. */
typedef struct {
  const void *weight, *bias, *scale, *shift, *grid, *cheap_weight, *cheap_bias;
  void *packed; /* its contents depend on the library */
} adderops_plan_weights;

typedef struct {
  adderops_plan_step step;
  int64_t dtype; /* of the weights */
} adderops_plan_packing;

typedef struct {
  adderops_plan_weights weights;
  int64_t
      *bytes; /* receives the size of `packed`, which may be NULL to ask for it. A size of 0 leaves it NULL */
} adderops_plan_packing_tensors;

/* Any other place is the index of an input or output. */
enum adderops_plan_place {
  ADDEROPS_GROUP_ARENA = -1, /* holds the samples that go through a stage together */
  ADDEROPS_BATCH_ARENA = -2  /* holds all samples, from one stage to the next */
};

/* Some channels of dense maps. */
typedef struct {
  int64_t place, offset; /* of those maps; the offset counts elements of one sample's arena */
  int64_t dtype, channels_last, all_channels;
  int64_t first_channel, channels, height, width;
} adderops_plan_value;

/* Consecutive steps, which take a group of samples at a time. */
typedef struct {
  int64_t steps;
  int64_t group;       /* the most samples for each thread */
  int64_t least_group; /* with fewer samples for each, the threads share every step */
  int64_t arena;       /* elements for each sample */
} adderops_plan_stage;

typedef struct {
  int64_t batch, dtype;          /* the dtype is that of the arithmetic and the arenas */
  int64_t batch_arena;           /* elements for each sample */
  adderops_plan_stage stages[4]; /* those that are not needed have no steps */
} adderops_plan;

/* The address of the values' table follows the last step's weights, and then those of the inputs and outputs.
 */
typedef struct {
  const adderops_plan_step *steps; /* each one's adderops_plan_weights follow this struct in memory */
} adderops_plan_tensors;

ADDEROPS_API const char *adderops_plan_pack(const adderops_plan_packing *,
                                            const adderops_plan_packing_tensors *, const adderops_runtime *);
ADDEROPS_API const char *adderops_plan_run(const adderops_plan *, const adderops_plan_tensors *,
                                           const adderops_runtime *);

#ifdef __cplusplus
}
#endif

#endif
