/* The int8 matmul of int8_cpu.py: whole on x86, and the passes before and after oneDNN's anywhere. */

#include "vectors.h"

/* Writes a row's codes, and its step and zero. */
static void quantize_row(const float *restrict x, long width, float levels, uint8_t *restrict codes,
                         float *restrict scaling) {
  /* `flaw` stays 0 unless a value is NaN or infinite, and then carries that to the output. */
  float low = 0, high = 1e-30f, flaw = 0;
#pragma omp simd reduction(min : low) reduction(max : high) reduction(+ : flaw)
  for (long i = 0; i < width; i++) {
    low = x[i] < low ? x[i] : low;
    high = x[i] > high ? x[i] : high;
    flaw += x[i] * 0.0f;
  }
  float step = (high - low) / levels, zero = floorf(low / step);
  scaling[0] = step + flaw;
  scaling[1] = zero;
  for (long i = 0; i < width; i++) codes[i] = (int32_t)rintf(x[i] / step - zero);
}

void quantize(const float *x, long rows, long width, float levels, uint8_t *codes, float *scaling) {
#pragma omp parallel for if (rows > 1 && rows * width > SHARED_WORK)
  for (long r = 0; r < rows; r++)
    quantize_row(x + r * width, width, levels, codes + r * width, scaling + 2 * r);
}

/* `out` may be `product`. */
void finish(const float *product, long rows, long width, const float *restrict scaling,
            const float *restrict sums, const float *restrict bias, float *out) {
#pragma omp parallel for if (rows > 1 && rows * width > SHARED_WORK)
  for (long r = 0; r < rows; r++) {
    float step = scaling[2 * r], zero = scaling[2 * r + 1];
#pragma omp simd
    for (long i = 0; i < width; i++)
      out[r * width + i] = (product[r * width + i] + zero * sums[i]) * step + bias[i];
  }
}

#if defined(__AVX2__)
#include <immintrin.h>

#if LANES == 16
#define X86(name) _mm512_##name
typedef __m512i bytes;
#else
#define X86(name) _mm256_##name
typedef __m256i bytes;
#endif

/* Adds four products of an unsigned and a signed byte to each lane. */
TILE ivec add_products(ivec sums, ivec codes, ivec weights) {
#if defined(__AVX512VNNI__)
  return (ivec)X86(dpbusd_epi32)((bytes)sums, (bytes)codes, (bytes)weights);
#elif defined(__AVXVNNI__) && LANES == 8
  return (ivec)X86(dpbusd_avx_epi32)((bytes)sums, (bytes)codes, (bytes)weights);
#else
  bytes pairs = X86(maddubs_epi16)((bytes)codes, (bytes)weights);
  return sums + (ivec)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#endif
}

#define TILE_ROWS 4
/* The codes that each panel meets in turn, few enough to stay in the second-level cache. */
#define CHUNK_BYTES (192 << 10)

/* `terms` are the panel's scales, sums and bias. */
TILE void multiply_tile(int rows, const uint8_t *codes, const float *scaling, long depth,
                        const ivec *panel, const vec *terms, float *out, long outputs, long columns) {
  ivec sums[TILE_ROWS][2] = {0};
  for (long k = 0; k < depth; k += 4, panel += 2) {
    __builtin_prefetch(panel + 64);
    UNROLL for (int r = 0; r < rows; r++) {
      int32_t four;
      memcpy(&four, codes + r * depth + k, 4);
      UNROLL for (int h = 0; h < 2; h++) sums[r][h] = add_products(sums[r][h], (ivec){0} + four, panel[h]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    float edge[PANEL], *place = columns < PANEL ? edge : out + r * outputs;
    UNROLL for (int h = 0; h < 2; h++) {
      vec product = __builtin_convertvector(sums[r][h], vec) * terms[h];
      AT(place + h * LANES) = (product + scaling[2 * r + 1] * terms[2 + h]) * scaling[2 * r] + terms[4 + h];
    }
    if (columns < PANEL) memcpy(out + r * outputs, edge, 4 * columns);
  }
}

/* `packed` is (panels, depth / 4, PANEL, 4), and `terms` is (panels, 3, PANEL). */
int linear(const float *x, long rows, long width, float levels, const int8_t *packed,
           const float *terms, long outputs, float *out) {
  long depth = ROUND_UP(width, 4), chunk = ROUND_UP(CHUNK_BYTES / depth + 1, TILE_ROWS);
  float *scaling = malloc(rows * (8 + depth) + 1);
  if (!scaling) return 1;
  uint8_t *codes = (uint8_t *)(scaling + 2 * rows); /* those past `width` meet zero weights */
#pragma omp parallel if (rows * width * outputs > 8 * SHARED_WORK)
  {
#pragma omp for
    for (long r = 0; r < rows; r++)
      quantize_row(x + r * width, width, levels, codes + r * depth, scaling + 2 * r);
    for (long first = 0; first < rows; first += chunk)
#pragma omp for nowait
      for (long n = 0; n < outputs; n += PANEL)
        for (long r = first; r < MIN(rows, first + chunk); r += TILE_ROWS) {
#define MULTIPLY(count)                                                                       \
  multiply_tile(count, codes + r * depth, scaling + 2 * r, depth, (ivec *)(packed + n * depth), \
                (vec *)(terms + 3 * n), out + r * outputs + n, outputs, outputs - n)
          long left = rows - r;
          left > 3 ? MULTIPLY(4) : left > 2 ? MULTIPLY(3) : left > 1 ? MULTIPLY(2) : MULTIPLY(1);
        }
  }
  free(scaling);
  return 0;
}
#endif
