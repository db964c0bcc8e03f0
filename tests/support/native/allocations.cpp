#include "allocations.h"

#include <dlfcn.h>

#include <atomic>
#include <limits>
#include <new>

namespace allocations {
namespace {

// No test's tensors justify this much scratch memory, so asking for it is a fault, and must harm nobody else.
constexpr std::size_t kMostBytes = 1 << 30;
constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

std::atomic<int64_t> successes_left = kNever;
thread_local bool exempt = false;

// Hands on to the operator that this one hides, which may be AddressSanitizer's.
template <bool Array, class... Alignment>
void *allocate(const char *symbol, std::size_t size, Alignment... more) {
  static const auto hidden = reinterpret_cast<void *(*)(std::size_t, Alignment...)>(dlsym(RTLD_NEXT, symbol));
  if (size > kMostBytes || (!exempt && successes_left-- == 0))
    throw std::bad_alloc();
  return hidden(size, more...);
}

} // namespace

void fail_after(int64_t successes) { successes_left = successes; }
bool stop_failing() { return successes_left.exchange(kNever) < 0; }

Exempt::Exempt() { exempt = true; }
Exempt::~Exempt() { exempt = false; }

} // namespace allocations

using allocations::allocate;

void *operator new(std::size_t size) { return allocate<false>("_Znwm", size); }
void *operator new[](std::size_t size) { return allocate<true>("_Znam", size); }
void *operator new(std::size_t size, std::align_val_t alignment) {
  return allocate<false>("_ZnwmSt11align_val_t", size, alignment);
}
void *operator new[](std::size_t size, std::align_val_t alignment) {
  return allocate<true>("_ZnamSt11align_val_t", size, alignment);
}
