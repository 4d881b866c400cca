// A stable sort of indices by integer keys, on one thread. It is a least-significant-digit radix
// sort, which has no branches to mispredict, over only as many bits as the keys' range needs.
#pragma once

#include "cpu/support/tasks.h"

namespace torchroi {
namespace {

// An index in the low half and its current sort key in the high half.
using Entry = uint64_t;

TORCHROI_INLINE uint32_t index_of(Entry entry) {
  return uint32_t(entry);
}
TORCHROI_INLINE uint32_t key_of(Entry entry) {
  return uint32_t(entry >> 32);
}
TORCHROI_INLINE Entry make_entry(uint32_t key, uint32_t index) {
  return Entry(key) << 32 | index;
}
TORCHROI_INLINE int bit_length(uint64_t value) {
  return value ? 64 - __builtin_clzll(value) : 0;
}

// In entries. Measured by `python -m benchmarks.box_costs`.
constexpr int64_t kLongestInsertionSort = 24;

const Route kRadixSort("radix_sort");

TORCHROI_INLINE bool uses_radix_sort(int64_t count) {
  return count > 1 && kRadixSort.taken_if(count > kLongestInsertionSort);
}

class Sorter {
 public:
  // Sorts by the keys that the entries hold.
  void sort(Entry* entries, int64_t count) {
    if (!uses_radix_sort(count)) return insertion_sort(entries, count);
    uint32_t low = ~0u;
    uint32_t high = 0;
    for (int64_t i = 0; i < count; ++i) {
      low = minimum(low, key_of(entries[i]));
      high = maximum(high, key_of(entries[i]));
    }
    const int bits = bit_length(high - low);
    if (bits == 0) return;
    // A pass walks the entries and the buckets, so there should be about as many of each.
    const int widest_digit = clamp(bit_length(count), kFewestDigitBits, kMostDigitBits);
    const int passes = int(ceil_div(bits, widest_digit));
    const int digit_bits = int(ceil_div(bits, passes));
    const uint32_t buckets = 1u << digit_bits;
    Entry* from = entries;
    Entry* to = spare_.reserve(count);
    for (int shift = 0; shift < bits; shift += digit_bits) {
      const auto digit = [=](Entry entry) {
        return (key_of(entry) - low) >> shift & (buckets - 1);
      };
      uint32_t starts[1 << kMostDigitBits];
      memset(starts, 0, buckets * sizeof(uint32_t));
      for (int64_t i = 0; i < count; ++i) ++starts[digit(from[i])];
      uint32_t total = 0;
      for (uint32_t i = 0; i < buckets; ++i) total += std::exchange(starts[i], total);
      for (int64_t i = 0; i < count; ++i) to[starts[digit(from[i])]++] = from[i];
      std::swap(from, to);
    }
    if (from != entries) memcpy(entries, from, count * sizeof(Entry));
  }

  // Sorts by `key(index)`, a signed integer of 32 or 64 bits. Wide keys take two sorts, unless
  // their range fits one.
  template <class KeyOf>
  void sort_by(Entry* entries, int64_t count, const KeyOf& key) {
    using Key = decltype(key(0));
    Key low = std::numeric_limits<Key>::min();
    Key high = std::numeric_limits<Key>::max();
    if constexpr (sizeof(Key) == 8) {
      std::swap(low, high);
      for (int64_t i = 0; i < count; ++i) {
        const Key value = key(index_of(entries[i]));
        low = minimum(low, value);
        high = maximum(high, value);
      }
    }
    for (int shift = 0; shift < bit_length(uint64_t(high) - uint64_t(low)); shift += 32) {
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t index = index_of(entries[i]);
        entries[i] = make_entry(uint32_t((uint64_t(key(index)) - uint64_t(low)) >> shift), index);
      }
      sort(entries, count);
    }
  }

 private:
  static constexpr int kFewestDigitBits = 6;
  static constexpr int kMostDigitBits = 11;  // 8 KB of counters, which stay in the L1 cache

  static void insertion_sort(Entry* entries, int64_t count) {
    for (int64_t i = 1; i < count; ++i) {
      const Entry entry = entries[i];
      int64_t at = i;
      for (; at > 0 && key_of(entries[at - 1]) > key_of(entry); --at) entries[at] = entries[at - 1];
      entries[at] = entry;
    }
  }

  Scratch<Entry> spare_;
};

}  // namespace
}  // namespace torchroi
