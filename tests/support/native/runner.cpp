// Serves calls to one native library over stdin and stdout. remote.py is the other end.
//
// Numbers are int64, and a string is its length and then its bytes.
//   request: entry, params, threads, starve, block count, {misalignment, bytes}..., tensor count,
//            {block, offset}...
//   reply:   error (empty on success), failed allocations, the bytes of every block
// A block is the memory of tensors that overlap; a null tensor has block -1.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <string>
#include <thread>
#include <vector>

#include "adderops.h"
#include "allocations.h"
#include "guarded_memory.h"

namespace {

[[noreturn]] void fail(const char *message) {
  std::fprintf(stderr, "runner: %s\n", message);
  std::_Exit(1);
}

void receive(void *data, size_t size) {
  if (std::fread(data, 1, size, stdin) != size)
    fail("the request was cut short");
}

int64_t receive_number() {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

std::vector<char> receive_string() {
  std::vector<char> bytes(receive_number());
  receive(bytes.data(), bytes.size());
  return bytes;
}

int64_t threads;

// Splits the range as torch_parallel_for does.
int32_t parallel_for(int64_t begin, int64_t end, int64_t grain, adderops_range_fn body, void *context) {
  const int64_t chunk = std::max({grain, (end - begin + threads - 1) / threads, int64_t{1}});
  std::vector<std::jthread> workers;
  for (int64_t first = begin + chunk; first < end; first += chunk) {
    const allocations::Exempt own;
    workers.emplace_back(body, first, std::min(end, first + chunk), context);
  }
  if (begin < end)
    body(begin, std::min(end, begin + chunk), context);
  return 0;
}

// Fails each allocation of a call in turn, and returns how many there were. The call must report that, and
// then give its usual bits. Each round has a new thread, which has no scratch memory yet.
template <class Call> int64_t starve(const std::vector<std::span<char>> &blocks, const Call &call) {
  const auto contents = [&] {
    std::vector<std::vector<char>> copies;
    for (const std::span<char> block : blocks)
      copies.emplace_back(block.begin(), block.end());
    return copies;
  };
  const auto before = contents();
  const auto call_afresh = [&] {
    for (size_t i = 0; i < blocks.size(); ++i)
      std::ranges::copy(before[i], blocks[i].begin());
    return call();
  };
  call();
  const auto usual = contents();
  int64_t rounds = 0;
  for (bool failed = true; failed; rounds += failed)
    std::jthread([&] {
      allocations::fail_after(rounds);
      const char *error = call_afresh();
      if ((failed = allocations::stop_failing()) && !error)
        fail("a failed allocation was not reported");
      if (call_afresh() || contents() != usual)
        fail("the call after a failed allocation went wrong");
    }).join();
  return rounds;
}

void serve(void *library, std::FILE *replies) {
  const std::vector<char> name = receive_string(), params = receive_string();
  threads = receive_number();
  const bool starves = receive_number();
  static std::deque<GuardedMemory> memory; // kept between calls, which spares them the page faults
  std::vector<std::span<char>> blocks(receive_number());
  memory.resize(std::max(memory.size(), blocks.size()));
  for (size_t i = 0; i < blocks.size(); ++i) {
    const int64_t misalignment = receive_number(), size = receive_number();
    blocks[i] = memory[i].take(size, misalignment, (size / 4 + threads + i) % 3 == 0);
    receive(blocks[i].data(), size);
  }
  std::vector<void *> tensors(receive_number());
  for (void *&tensor : tensors) {
    const int64_t block = receive_number(), offset = receive_number();
    tensor = block < 0 ? nullptr : blocks.at(block).data() + offset;
  }

  using Entry = const char *(const void *, const void *, const adderops_runtime *);
  const auto entry = reinterpret_cast<Entry *>(dlsym(library, std::string(name.data(), name.size()).c_str()));
  const adderops_runtime runtime{parallel_for, threads, 0, nullptr};
  const auto call = [&] { return entry ? entry(params.data(), tensors.data(), &runtime) : dlerror(); };
  const int64_t starved = starves ? starve(blocks, call) : 0;
  const char *error = call();
  for (size_t i = 0; i < blocks.size(); ++i)
    if (!memory[i].guards_are_intact())
      fail("a guard zone was overwritten");

  const int64_t length = error ? std::strlen(error) : 0;
  std::fwrite(&length, sizeof length, 1, replies);
  std::fputs(error ? error : "", replies);
  std::fwrite(&starved, sizeof starved, 1, replies);
  for (const std::span<char> block : blocks)
    std::fwrite(block.data(), 1, block.size(), replies);
  std::fflush(replies);
}

} // namespace

int main(int argc, char **argv) {
  if (argc != 2)
    fail("usage: runner LIBRARY");
  // A printf in a kernel must not land in a reply.
  std::FILE *replies = fdopen(dup(STDOUT_FILENO), "wb");
  dup2(STDERR_FILENO, STDOUT_FILENO);
  void *library = dlopen(argv[1], RTLD_NOW);
  if (!library)
    fail(dlerror());
  while (std::ungetc(std::getchar(), stdin) != EOF)
    serve(library, replies);
}
