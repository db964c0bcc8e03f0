// What a walk (sliding_walks.h) sees across its direction of travel.
//
// Every strip type turns a line of the source into `kSources` vectors, by masked loads that leave zeros in
// the padding. `source_of(target, tap)` says which of them a vector of targets meets under one of `kTaps`
// weights, or is negative.
#pragma once

#include "cpu/adder/blocks.h"
#include "sliding_plan.h"

namespace adderops::narrow::sliding {

using V = Vec<float>;

ADDEROPS_INLINE Bits<V> lane_numbers() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Bits<V>{I...};
  }(std::make_integer_sequence<int, L>{});
}

// Memory under the other lanes is not touched.
class LaneMask {
public:
  LaneMask() = default;
#ifdef __AVX512F__
  explicit LaneMask(uint32_t bits) : mask_(bits) {}
  ADDEROPS_INLINE V load(const float *from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  ADDEROPS_INLINE V merge(V others, const float *from) const {
    return _mm512_mask_loadu_ps(others, mask_, from);
  }
  ADDEROPS_INLINE void store(float *to, V value) const { _mm512_mask_storeu_ps(to, mask_, value); }

private:
  __mmask16 mask_;
#else
  explicit LaneMask(uint32_t bits)
      : mask_(__m256i(splat(bits) << Vec<uint32_t>{31, 30, 29, 28, 27, 26, 25, 24})),
        count_(std::countr_one(bits)) {}
  ADDEROPS_INLINE V load(const float *from) const { return _mm256_maskload_ps(from, mask_); }
  // Only for a mask of the first lanes.
  ADDEROPS_INLINE void store(float *to, V value) const { store_first(to, value, count_); }

private:
  __m256i mask_;
  int count_;
#endif
};

// The channels that a walk works on.
struct Block {
  int64_t source, target;           // offsets of the first
  int64_t next_source, next_target; // from there to the second plane of a pair
  uint32_t lanes, second_lanes;     // that have a channel: all or none for a plane
  bool adds, completes;             // whether other walks come before it, and none after it, to its targets
  // For each tap along the walk: those across it, and what they add in the padding. Then the bias, scale and
  // shift.
  const V *weights;
};

// Masked accesses to one tensor, each a general register from which a walk's offset in bytes counts.
template <int Count, bool Pair> class Accesses {
public:
  // `next` leads from the first plane of a pair to the second, and `second_lanes` are in use there.
  ADDEROPS_INLINE Accesses(const float *first, int64_t next, const Access *list, uint32_t lanes,
                           uint32_t second_lanes) {
    unrolled<Count>([&](auto i) ADDEROPS_INLINED {
      constexpr bool kSecond = Pair && i % 2;
      const int64_t offset = list[i].offset + (kSecond ? next : 0);
      starts_[i] = opaque(reinterpret_cast<char *>(uintptr_t(first) + offset * sizeof(float)));
      lanes_[i] = LaneMask(list[i].lanes & (kSecond ? second_lanes : lanes));
    });
  }

  ADDEROPS_INLINE V piece(int64_t offset, int i) const { return lanes_[i].load(at(offset, i)); }

  ADDEROPS_INLINE V get(int64_t offset, int i) const {
    if constexpr (Pair)
      return lanes_[2 * i + 1].merge(piece(offset, 2 * i), at(offset, 2 * i + 1));
    else
      return piece(offset, i);
  }

  ADDEROPS_INLINE void put(int64_t offset, int i, V value) const {
    lanes_[i].store(at(offset, i), value);
    if constexpr (Pair)
      lanes_[1].store(at(offset, 1), value);
  }

private:
  ADDEROPS_INLINE float *at(int64_t offset, int i) const {
    return reinterpret_cast<float *>(starts_[i] + offset);
  }

  char *starts_[Count];
  LaneMask lanes_[Count];
};

template <int Count, bool Pair> struct Targets : Accesses<Count * (1 + Pair), Pair> {
  static constexpr int kCount = Count;
  ADDEROPS_INLINE Targets(const float *first, const Strip &strip, const Block &block)
      : Targets::Accesses(first, block.next_target, strip.targets, block.lanes, block.second_lanes) {}
};

template <int Loads, bool Pair> struct Sources : Accesses<Loads, Pair> {
  ADDEROPS_INLINE Sources(const float *first, const Strip &strip, const Block &block)
      : Sources::Accesses(first, block.next_source, strip.sources, block.lanes, block.second_lanes) {}
};

// Channels-last: the lanes are channels, and the strip is two rows of targets that travel along the columns.
template <int K, int Stride, bool Up> struct Rows : Sources<rows_read(K, Stride, Up), false> {
  using Rows::Sources::Sources;
  using Target = Targets<2, false>;
  static constexpr int kSources = rows_read(K, Stride, Up), kTaps = K;
  static constexpr int source_of(int target, int tap) {
    return !Up ? Stride * target + tap : tap % 2 == target ? tap / 2 : -1;
  }
};

// Contiguous: the lanes are columns, which travel down the rows.
template <int Taps, int Loads, bool Pair> struct ColumnSources : Sources<Loads, Pair> {
  using ColumnSources::Sources::Sources;
  using Target = Targets<1, Pair>;
  static constexpr int kSources = Taps, kTaps = Taps;
  static constexpr int source_of(int, int tap) { return tap; }
};

template <int K> using Columns = ColumnSources<K, K, false>;

// With stride 2, two loads hold the sources of two taps in alternate lanes.
template <int K, bool Pair> struct AlternateColumns : ColumnSources<K, (K + 1) / 2 * 2, Pair> {
  using AlternateColumns::ColumnSources::ColumnSources;

  ADDEROPS_INLINE V get(int64_t offset, int tap) const {
    const V first = this->piece(offset, tap & ~1), second = this->piece(offset, tap | 1);
    return tap % 2 ? shuffle(first, second, [](int i) { return 2 * i + 1; })
                   : shuffle(first, second, [](int i) { return 2 * i; });
  }
};

// The input gradient of stride 2: neighbouring lanes share a source, and take the even and the odd taps. The
// one load starts `kTaps - 1` sources before the first lane's, and its last lane is always zero.
template <int K> struct RepeatedColumns : ColumnSources<(K + 1) / 2, 1, false> {
  using RepeatedColumns::ColumnSources::kTaps;

  ADDEROPS_INLINE RepeatedColumns(const float *first, const Strip &strip, const Block &block)
      : RepeatedColumns::ColumnSources(first, strip, block) {
    const Bits<V> columns = lane_numbers() + strip.first_tap;
    unrolled<kTaps>([&](auto tap) ADDEROPS_INLINED {
      picks_[tap] = (columns & 1) + 2 * tap < K ? (columns >> 1) + (kTaps - 1 - tap) : L - 1;
    });
  }

  ADDEROPS_INLINE V get(int64_t offset, int tap) const {
    return permute(this->piece(offset, 0), picks_[tap]);
  }

private:
  Bits<V> picks_[kTaps];
};

} // namespace adderops::narrow::sliding
