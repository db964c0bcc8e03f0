// Memory for one tensor at a time, which shows any access outside it.
//
// AddressSanitizer does not see masked and streaming vector instructions. So the tensor also lies against
// inaccessible pages at one end, and between zones of NaN that must come back unchanged.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <new>
#include <span>
#include <vector>

class GuardedMemory {
public:
  GuardedMemory() = default;
  GuardedMemory(const GuardedMemory &) = delete;
  ~GuardedMemory() { release(); }

  // `size` bytes that start `misalignment` past a multiple of 16, next to the lower or the upper pages.
  std::span<char> take(int64_t size, int64_t misalignment, bool low) {
    if (size + kZone > std::ssize(all_))
      reserve((size / kFence + 2) * kFence);
    ASAN_POISON_MEMORY_REGION(taken_.data(), taken_.size());
    const int64_t room = all_.size();
    const int64_t begin = misalignment + (low ? 0 : (room - size - misalignment) / 16 * 16);
    taken_ = all_.subspan(begin, size);
    zones_[0] = all_.first(begin).last(std::min(begin, kZone));
    zones_[1] = all_.subspan(begin + size, std::min(room - begin - size, kZone));
    for (const std::span<char> zone : zones_) {
      ASAN_UNPOISON_MEMORY_REGION(zone.data(), zone.size());
      std::memset(zone.data(), kFill, zone.size());
    }
    ASAN_POISON_MEMORY_REGION(zones_[0].data(), zones_[0].size() + size + zones_[1].size());
    ASAN_UNPOISON_MEMORY_REGION(taken_.data(), size);
    return taken_;
  }

  bool guards_are_intact() const {
    static const std::vector<char> filled(kZone, kFill);
    return std::ranges::all_of(zones_, [](std::span<char> zone) {
      ASAN_UNPOISON_MEMORY_REGION(zone.data(), zone.size());
      const bool intact = std::memcmp(zone.data(), filled.data(), zone.size()) == 0;
      ASAN_POISON_MEMORY_REGION(zone.data(), zone.size());
      return intact;
    });
  }

private:
  static constexpr int64_t kFence = 1 << 20, kZone = 4096;
  static constexpr char kFill = char(0xFF);

  void reserve(int64_t size) {
    release();
    void *mapping = mmap(nullptr, size + 2 * kFence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
      throw std::bad_alloc();
    all_ = {static_cast<char *>(mapping) + kFence, size_t(size)};
    mprotect(all_.data(), size, PROT_READ | PROT_WRITE);
    ASAN_POISON_MEMORY_REGION(all_.data(), size);
  }

  void release() {
    if (all_.empty())
      return;
    ASAN_UNPOISON_MEMORY_REGION(all_.data(), all_.size());
    munmap(all_.data() - kFence, all_.size() + 2 * kFence);
    all_ = taken_ = {};
  }

  std::span<char> all_, taken_, zones_[2];
};
