// The huge-page hint, for tensors that torch fills.
#include "cpu/runtime.h"

const char *adderops_prefer_huge_pages(const int64_t *bytes, void *const *tensor, const adderops_runtime *) {
  adderops::prefer_huge_pages(*tensor, *bytes);
  return nullptr;
}
