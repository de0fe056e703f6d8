// A hash of what the ranks of a sharded vocabulary must agree on. It travels in spare bits of the first
// message, so that ranks with other targets or options find out without another collective.
#pragma once

#include "core/portable.h"

namespace moesaic {

// The upper bits of the result are the good ones.
MOESAIC_HOST_DEVICE uint64_t mix_into(uint64_t hash, uint64_t value) {
  hash = (hash ^ value ^ (value >> 32)) * 0x9e3779b97f4a7c15U + 1;
  return (hash ^ (hash >> 29)) * 0xbf58476d1ce4e5b9U;
}

template <class... Values>
MOESAIC_HOST_DEVICE uint64_t fingerprint_of(Values... values) {
  uint64_t hash = 0;
  ((hash = mix_into(hash, static_cast<uint64_t>(values))), ...);
  return hash;
}

// Two words of a message that is reduced by maximum carry the fingerprint and its complement, above their own
// 32 bits. The two maxima are still complements only if all ranks sent the same, and then the lower bits are
// reduced as if nothing were above them.
MOESAIC_HOST_DEVICE void embed_fingerprint(uint64_t* words, uint64_t fingerprint) {
  words[0] |= fingerprint >> 33 << 32;
  words[1] |= ~fingerprint >> 33 << 32;
}

MOESAIC_HOST_DEVICE bool max_words_agree(const uint64_t* words) {
  return (words[0] ^ words[1]) >> 32 == 0x7fffffffU;
}

}  // namespace moesaic
