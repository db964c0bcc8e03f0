// Makes a chosen `operator new` of the process fail, on whichever thread it happens.
#pragma once

#include <cstdint>

namespace allocations {

void fail_after(int64_t successes);
// Returns whether the failure came about.
bool stop_failing();

// While one lives, this thread's allocations are not counted.
struct Exempt {
  Exempt();
  ~Exempt();
};

} // namespace allocations
