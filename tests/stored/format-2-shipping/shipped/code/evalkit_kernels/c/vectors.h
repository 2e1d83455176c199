/* The widest vectors of the CPU that compiles this. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
/* A packed matrix is stored in panels of this many columns. */
#define PANEL (2 * LANES)
/* Below this many values, waking a second thread costs more than it saves. */
#define SHARED_WORK 32768
/* Inlined with constant sizes, so that a tile's sums stay in registers. */
#define TILE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define ROUND_UP(a, step) (((a) + (step) - 1) / (step) * (step))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float quad __attribute__((vector_size(16)));
#define AT(pointer) (*(vec *)(pointer))

long panel_width(void) { return PANEL; }

TILE vec pick(ivec where, vec yes, vec no) { return (vec)((where & (ivec)yes) | (~where & (ivec)no)); }

TILE float total(vec values) {
  union { vec whole; quad parts[LANES / 4]; } split = {values};
  quad sum = split.parts[0];
  UNROLL for (int i = 1; i < LANES / 4; i++) sum += split.parts[i];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

TILE float dot(const float *a, const float *b, long width) {
  vec sums = {0};
  long i = 0;
  for (; i + LANES <= width; i += LANES) sums += AT(a + i) * AT(b + i);
  float sum = total(sums);
  for (; i < width; i++) sum += a[i] * b[i];
  return sum;
}

/* It passes over NaN. */
TILE float largest(const float *values, long count) {
  vec tops = (vec){0} - INFINITY;
  float top = -INFINITY;
  long i = 0;
  for (; i + LANES <= count; i += LANES) tops = pick(AT(values + i) > tops, AT(values + i), tops);
  for (; i < count; i++) top = values[i] > top ? values[i] : top;
  for (int lane = 0; lane < LANES; lane++) top = tops[lane] > top ? tops[lane] : top;
  return top;
}

/* For x <= 0, to float32's precision. Below -60 it is 0: subnormal products are very slow. */
TILE vec exponential(vec x) {
  const float shift = 12582912.0f; /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */
  vec shifted = x * 1.44269504f + shift, n = shifted - shift;
  vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
  vec series = ((r * (1 / 720.f) + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f;
  series = ((series * r + 0.5f) * r + 1) * r + 1;
  return pick(x < -60, (vec){0}, series * (vec)(((ivec)shifted + 127) << 23));
}
