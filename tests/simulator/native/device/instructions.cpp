// The PTX instructions that translated kernels call out for.
#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>

#include "kernel.h"

namespace {

// Rounds once, in the current rounding mode, to a 16-bit format with so many bits of mantissa.
u16 narrow(f64 x, int mantissa) {
  const int bias = (1 << (14 - mantissa)) - 1;
  const int infinity = (2 * bias + 1) << mantissa;
  const int sign = std::signbit(x) ? 0x8000 : 0;
  if (std::isnan(x)) return 0x7FFF;
  if (std::isinf(x)) return sign | infinity;
  int exponent = std::max(std::ilogb(x), 1 - bias);
  int steps = std::fabs(std::nearbyint(std::ldexp(x, mantissa - exponent)));
  // `steps` includes the leading one, which adds one to the exponent's field, or two if the rounding carried.
  int magnitude = ((exponent + bias - 1) << mantissa) + steps;
  if (magnitude < infinity) return sign | magnitude;
  int mode = std::fegetround();
  bool overflows = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
  return sign | (overflows ? infinity : infinity - 1);
}

u64 low_bits(u32 count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

}  // namespace

void sim_set_rounding(Rounding rounding) {
  const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(modes[rounding]);
}

// A GPU's NaN has all its bits set, unlike a CPU's. Code that rounds by adding to the bits can tell the difference.
f32 sim_canonical(f32 x) { return std::isnan(x) ? std::bit_cast<f32>(0x7FFFFFFF) : x; }

f32 sim_flush(f32 x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }

f64 sim_saturate(f64 x) { return x > 0 ? std::min(x, 1.0) : 0; }

// C leaves open which of two zeros is the smaller.
f64 sim_min(f64 a, f64 b) { return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b); }

f64 sim_max(f64 a, f64 b) { return a == b ? (std::signbit(a) ? b : a) : std::fmax(a, b); }

f32 sim_from_f16(u16 bits) {
  int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  f32 magnitude = exponent ? std::ldexp(1024 + mantissa, exponent - 25) : std::ldexp(mantissa, -24);
  if (exponent == 31) magnitude = mantissa ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

f32 sim_from_bf16(u16 bits) { return std::bit_cast<f32>(u32(bits) << 16); }

u16 sim_to_f16(f64 x) { return narrow(x, 10); }

u16 sim_to_bf16(f64 x) { return narrow(x, 7); }

s64 sim_to_signed(f64 x, int bits) {
  f64 limit = std::ldexp(1, bits - 1);
  if (std::isnan(x)) return 0;
  return x >= limit ? s64(low_bits(bits - 1)) : s64(std::max(x, -limit));
}

u64 sim_to_unsigned(f64 x, int bits) {
  if (!(x > 0)) return 0;
  return x >= std::ldexp(1, bits) ? low_bits(bits) : u64(x);
}

u64 sim_extract(u64 a, u32 start, u32 length, int bits, int is_signed) {
  start &= 255;
  length &= 255;
  if (!length) return 0;
  u32 inside = start < u32(bits) ? std::min(length, bits - start) : 0;
  u64 field = inside ? a >> start & low_bits(inside) : 0;
  bool negative = is_signed && (a >> std::min<u32>(start + length - 1, bits - 1) & 1);
  return negative ? field | ~low_bits(inside) : field;
}

u64 sim_insert(u64 field, u64 base, u32 start, u32 length, int bits) {
  start &= 255;
  if (start >= u32(bits)) return base;
  u64 mask = low_bits(length & 255) << start;
  return (base & ~mask) | (field << start & mask);
}

u32 sim_permute(u32 a, u32 b, u32 selectors) {
  u64 bytes = u64(b) << 32 | a;
  u32 result = 0;
  for (int place = 0; place < 4; place++) {
    u32 selector = selectors >> 4 * place;
    s8 byte = bytes >> 8 * (selector & 7);
    bool spreads_sign = selector & 8;
    result |= u32(u8(spreads_sign ? byte >> 7 : byte)) << 8 * place;
  }
  return result;
}

u32 sim_logic(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int bit = 0; bit < 32; bit++) {
    int row = 4 * (a >> bit & 1) + 2 * (b >> bit & 1) + (c >> bit & 1);
    result |= (table >> row & 1) << bit;
  }
  return result;
}

u32 sim_shuffle(Thread* thread, Shuffle mode, u32 lane, u32 limits) {
  int own = thread->id % 32, given = lane % 32, segment = limits >> 8 & 31;
  int first = own & segment, bound = first | (limits & 31 & ~segment);
  const int sources[] = {own - given, own + given, own ^ given, first | (given & ~segment)};
  int source = sources[mode];
  bool in_range = mode == SHUFFLE_UP ? source >= bound : source <= bound;
  return thread->offers[in_range ? source : own];
}

// For ldmatrix and stmatrix. Eight lanes offer the rows of each 8x8 matrix, and each lane holds two of its elements.
u16* sim_matrix_element(Thread* thread, int matrix, int half, int transposed) {
  int lane = thread->id % 32, row = lane / 4, column = 2 * (lane % 4) + half;
  if (transposed) std::swap(row, column);
  return static_cast<u16*>(sim_shared(thread, u32(thread->offers[8 * matrix + row]), 16, READ)) + column;
}
