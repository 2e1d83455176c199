/* The passes before and after the int8 matmul, each in one sweep. int8_passes.py has the same in torch. */

#include <math.h>
#include <stdint.h>

#define LANES 32
/* Below this many values, waking a second thread costs more than it saves. */
#define SHARED_WORK 32768

/* Writes `codes` if it is given, and else `levels`, which hold the same values as floats. */
void quantize(const float *restrict x, long rows, long width, float token_levels,
              uint8_t *restrict codes, float *restrict levels, float *restrict scaling) {
#pragma omp parallel for if (rows > 1 && rows * width > SHARED_WORK)
  for (long r = 0; r < rows; r++) {
    const float *row = x + r * width;
    /* `flaws` stays 0 unless a value is NaN or infinite, and then carries that to the output. */
    float lows[LANES] = {0}, highs[LANES] = {0}, flaws[LANES] = {0};
    for (long start = 0; start < width; start += LANES) {
      int count = width - start < LANES ? width - start : LANES;
      for (int i = 0; i < count; i++) {
        float value = row[start + i];
        lows[i] = value < lows[i] ? value : lows[i];
        highs[i] = value > highs[i] ? value : highs[i];
        flaws[i] += value * 0.0f;
      }
    }
    float low = 0, high = 1e-30f, flaw = 0;
    for (int i = 0; i < LANES; i++) {
      low = lows[i] < low ? lows[i] : low;
      high = highs[i] > high ? highs[i] : high;
      flaw += flaws[i];
    }
    float step = (high - low) / token_levels, zero = floorf(low / step);
    scaling[2 * r] = step + flaw;
    scaling[2 * r + 1] = zero;
    if (codes)
      for (long i = 0; i < width; i++) codes[r * width + i] = (int32_t)rintf(row[i] / step - zero);
    else
      for (long i = 0; i < width; i++) levels[r * width + i] = row[i] / step - zero;
  }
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
