// The device behind cuda_runtime.h. It switches stacks, so it is built without instrumentation and tells
// AddressSanitizer about each switch.
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>

#include "adderops.h"
#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10, kDefaultShared = 48 << 10, kMaxShared = 64 << 10;

struct Device {
  int64_t multiprocessors = 132, max_blocks = INT32_MAX;
} device;

// __builtin_setjmp, unlike swapcontext, makes no system call.
struct Context {
  void *registers[5];
  bool started = false;
  const void *stack = nullptr;
  size_t stack_bytes = 0;
};

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

struct Fiber : Context {
  State state;
  int line;          // of its barrier
  unsigned argument; // its vote, or its source lane
  unsigned mask;
  uint64_t offered, answer;
};

Context scheduler;
Fiber fibers[kMaxThreads], *running;
const std::function<void()> *kernel_body;
void *shared_memory;
bool backwards;
std::map<void *, size_t> allowed_shared;
std::string first_kernel, last_kernel;
int64_t launches;

[[noreturn]] void fail(const char *message) {
  std::fprintf(stderr, "emulator: %s, in block %u of %s\n", message, blockIdx.x, last_kernel.c_str());
  std::_Exit(1);
}

void fiber_main();

[[noreturn, gnu::noipa]] void enter(Context &context) {
  if (context.started)
    __builtin_longjmp(context.registers, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {
      .ss_sp = const_cast<void *>(context.stack), .ss_flags = 0, .ss_size = context.stack_bytes};
  start.uc_link = nullptr;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
  fail("a fiber did not start");
}

[[gnu::noipa]] void switch_to(Context &from, Context &to) {
  void *fake_stack;
  from.started = true;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
  if (!__builtin_setjmp(from.registers))
    enter(to);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

uint64_t wait(State state) {
  running->state = state;
  switch_to(*running, scheduler);
  return running->answer;
}

// A fiber serves one thread of every block, for the life of the process.
void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    (*kernel_body)();
    wait(State::kDone);
  }
}

void resume(unsigned thread) {
  running = &fibers[thread];
  if (!running->stack) {
    running->stack_bytes = kStackBytes;
    running->stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  threadIdx = {thread, 0, 0};
  switch_to(scheduler, *running);
}

// Until every lane is at a barrier or done.
void run_warp(unsigned first, unsigned lanes) {
  Fiber *const warp = fibers + first;
  for (bool shuffled = true; shuffled;) {
    for (unsigned i = 0; i < lanes; ++i)
      if (const unsigned lane = backwards ? lanes - 1 - i : i; warp[lane].state == State::kReady)
        resume(first + lane);
    unsigned present = 0;
    for (unsigned lane = 0; lane < lanes; ++lane)
      present |= unsigned{warp[lane].state == State::kAtShuffle} << lane;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      Fiber &fiber = warp[lane];
      if (fiber.state != State::kAtShuffle)
        continue;
      if (fiber.mask & ~present || !(fiber.mask >> fiber.argument & 1))
        fail("a shuffle names a lane that does not take part");
      fiber.answer = warp[fiber.argument].offered, fiber.state = State::kReady;
    }
    shuffled = present;
  }
}

void run_block(unsigned threads) {
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  for (unsigned votes = 0;;) {
    for (unsigned i = 0; i < threads; ++i)
      fibers[i].state = State::kReady, fibers[i].answer = votes;
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = (backwards ? warps - 1 - i : i) * kWarp;
      run_warp(first, std::min(kWarp, threads - first));
    }
    const bool done = fibers[0].state == State::kDone;
    votes = 0;
    for (unsigned i = 0; i < threads; ++i) {
      if (fibers[i].state != fibers[0].state || (!done && fibers[i].line != fibers[0].line))
        fail("the threads do not reach the same barrier");
      votes += fibers[i].argument;
    }
    if (done)
      return;
  }
}

const std::string &name_of(void *kernel) {
  static std::map<void *, std::string> names;
  const auto [entry, added] = names.try_emplace(kernel);
  if (added) {
    char name[512];
    __sanitizer_symbolize_pc(static_cast<char *>(kernel) + 1, "%f", name, sizeof name); // as a return address
    entry->second = name;
  }
  return entry->second;
}

} // namespace

const char *cudaGetErrorString(cudaError_t error) {
  const char *const messages[] = {"no error", "invalid argument", "invalid configuration argument",
                                  "invalid device ordinal"};
  return messages[error];
}

cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrMaxGridDimX ? device.max_blocks : device.multiprocessors;
  return cudaSuccess;
}

void *dynamic_shared() { return shared_memory; }

cudaError_t emulator::allow_shared(void *kernel, int bytes) {
  if (size_t(bytes) > kMaxShared)
    return cudaErrorInvalidValue;
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t emulator::launch(void *kernel, dim3 grid, dim3 block, size_t shared_bytes,
                             const std::function<void()> &body) {
  last_kernel = name_of(kernel);
  if (++launches == 1)
    first_kernel = last_kernel;
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1)
    fail("only one dimension is emulated");
  if (grid.x < 1 || grid.x > device.max_blocks || block.x < 1 || block.x > kMaxThreads)
    return cudaErrorInvalidConfiguration;
  if (shared_bytes > allowed_shared.try_emplace(kernel, kDefaultShared).first->second)
    return cudaErrorInvalidValue;
  gridDim = grid, blockDim = block, kernel_body = &body;
  shared_memory = std::malloc(shared_bytes);
  for (blockIdx = {0, 0, 0}; blockIdx.x < grid.x; ++blockIdx.x) {
    std::memset(shared_memory, 0xff, shared_bytes);
    backwards = !backwards;
    run_block(block.x);
  }
  std::free(shared_memory);
  return cudaSuccess;
}

int emulator::barrier(bool vote, int line) {
  running->argument = vote, running->line = line;
  return wait(State::kAtBarrier);
}

uint64_t emulator::shuffle(unsigned mask, uint64_t value, unsigned source_lane) {
  running->mask = mask, running->offered = value, running->argument = source_lane % kWarp;
  return wait(State::kAtShuffle);
}

// Entry points for the tests.
extern "C" {

ADDEROPS_API const char *emulator_configure(const Device *wanted, const void *, const adderops_runtime *) {
  device = *wanted, launches = 0;
  return nullptr;
}

// The number of launches since the last report, and the first one's kernel.
ADDEROPS_API const char *emulator_report(const int64_t *size, char *const *text, const adderops_runtime *) {
  std::snprintf(*text, *size, "%ld %s", std::exchange(launches, 0), first_kernel.c_str());
  return nullptr;
}
}
