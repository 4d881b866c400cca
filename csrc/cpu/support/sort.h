// A stable radix sort of box numbers.
#pragma once

#include "cpu/support/tasks.h"

namespace torchroi {
namespace {

// A box number in the low half and its current sort key in the high half.
using Entry = uint64_t;

TORCHROI_INLINE uint32_t number_of(Entry entry) {
  return uint32_t(entry);
}
TORCHROI_INLINE uint32_t key_of(Entry entry) {
  return uint32_t(entry >> 32);
}
TORCHROI_INLINE Entry make_entry(uint32_t key, uint32_t number) {
  return Entry(key) << 32 | number;
}
TORCHROI_INLINE int bit_length(uint64_t value) {
  return value ? 64 - __builtin_clzll(value) : 0;
}

class Sorter {
 public:
  // Sorts by the keys that the entries hold.
  void sort(Entry* entries, int64_t count) {
    if (count <= kMostInserted) return insertion_sort(entries, count);
    uint32_t low = ~0u, high = 0;
    for (int64_t i = 0; i < count; ++i) {
      low = minimum(low, key_of(entries[i])), high = maximum(high, key_of(entries[i]));
    }
    const int bits = bit_length(high - low);
    if (bits == 0) return;
    const int passes = int(ceil_div(bits, clamp(bit_length(count), 6, kMostDigitBits)));
    const int digit_bits = int(ceil_div(bits, passes));
    const uint32_t digits = 1u << digit_bits;
    Entry *from = entries, *to = spare_.reserve(count);
    for (int shift = 0; shift < bits; shift += digit_bits, std::swap(from, to)) {
      uint32_t starts[1 << kMostDigitBits];
      memset(starts, 0, digits * sizeof(uint32_t));
      const auto digit = [=](Entry entry) { return (key_of(entry) - low) >> shift & (digits - 1); };
      for (int64_t i = 0; i < count; ++i) ++starts[digit(from[i])];
      for (uint32_t i = 0, total = 0; i < digits; ++i) total += std::exchange(starts[i], total);
      for (int64_t i = 0; i < count; ++i) to[starts[digit(from[i])]++] = from[i];
    }
    if (from != entries) memcpy(entries, from, count * sizeof(Entry));
  }

  // Sorts by `key(number)`, a signed integer of 32 or 64 bits.
  template <class KeyOf>
  void sort_by(Entry* entries, int64_t count, const KeyOf& key) {
    using Key = decltype(key(0));
    Key low = std::numeric_limits<Key>::min(), high = std::numeric_limits<Key>::max();
    if constexpr (sizeof(Key) == 8) {
      std::swap(low, high);
      for (int64_t i = 0; i < count; ++i) {
        const Key value = key(number_of(entries[i]));
        low = minimum(low, value), high = maximum(high, value);
      }
    }
    for (int shift = 0; shift < bit_length(uint64_t(high) - uint64_t(low)); shift += 32) {
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t number = number_of(entries[i]);
        entries[i] = make_entry(uint32_t((uint64_t(key(number)) - uint64_t(low)) >> shift), number);
      }
      sort(entries, count);
    }
  }

 private:
  static constexpr int kMostInserted = 24, kMostDigitBits = 11;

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
