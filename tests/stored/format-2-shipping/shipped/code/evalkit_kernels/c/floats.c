/* Float32 kernels that each do in one call what torch does in several, or more slowly. */

#include "vectors.h"

#define TILE_ROWS 4
#define TILE_OUTPUTS 3

typedef uint32_t words __attribute__((vector_size(4 * LANES)));

/* Outputs lie `apart` rows from each other: memory gives several distant runs faster than one.
   A `halved` weight has the upper 16 bits of each float, those of two vectors interleaved. */
TILE void multiply_tile(int halved, int rows, const float *x, long width, const float *weight,
                        const float *bias, long n, long apart, long outputs, float *out) {
  vec sums[TILE_ROWS][TILE_OUTPUTS] = {0};
  const float *lines[TILE_OUTPUTS];
  UNROLL for (int c = 0; c < TILE_OUTPUTS; c++)
    lines[c] = weight + MIN(n + c * apart, outputs - 1) * (width >> halved);
  long k = 0;
  for (; k + PANEL <= width; k += PANEL)
    UNROLL for (int c = 0; c < TILE_OUTPUTS; c++)
      UNROLL for (int h = 0; h < 2; h++) {
        vec own = AT(lines[c] + (halved ? k / 2 : k + h * LANES));
        if (halved) own = (vec)(h ? (words)own & 0xFFFF0000 : (words)own << 16);
        UNROLL for (int r = 0; r < rows; r++) sums[r][c] += AT(x + r * width + k + h * LANES) * own;
      }
  float found[TILE_ROWS][TILE_OUTPUTS];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < TILE_OUTPUTS; c++) found[r][c] = total(sums[r][c]);
  for (int c = 0; c < TILE_OUTPUTS && n < outputs; c++, n += apart)
    for (int r = 0; r < rows; r++) {
      float rest = k < width ? dot(x + r * width + k, lines[c] + k, width - k) : 0;
      out[r * outputs + n] = found[r][c] + rest + (bias ? bias[n] : 0);
    }
}

/* For few rows: it reads the weight once. A `halved` one has a width of whole panels. */
void linear(const float *x, long rows, long width, const float *weight, const float *bias,
            long outputs, float *out, long halved) {
  long apart = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
#pragma omp parallel for if (rows * width * outputs > SHARED_WORK)
  for (long n = 0; n < apart; n++)
    for (long r = 0; r < rows; r += TILE_ROWS) {
#define ON(form, count) \
  multiply_tile(form, count, x + r * width, width, weight, bias, n, apart, outputs, out + r * outputs)
#define MULTIPLY(count) (halved ? ON(1, count) : ON(0, count))
      long left = rows - r;
      left > 3 ? MULTIPLY(4) : left > 2 ? MULTIPLY(3) : left > 1 ? MULTIPLY(2) : MULTIPLY(1);
    }
}

/* Computes again, from the float weight, each logit within `margin` of its row's largest. */
void rescore(const float *x, long rows, long width, const float *weight, const float *bias,
             long outputs, float *logits, float margin) {
#pragma omp parallel for schedule(dynamic) if (rows > 1)
  for (long r = 0; r < rows; r++) {
    float *own = logits + r * outputs, least = largest(own, outputs) - margin;
    for (long n = 0; n < outputs; n++)
      if (own[n] >= least) own[n] = dot(x + r * width, weight + n * width, width) + (bias ? bias[n] : 0);
  }
}

void rmsnorm(const float *x, long rows, long width, const float *weight, float eps, float *out) {
#pragma omp parallel for if (rows * width > SHARED_WORK)
  for (long r = 0; r < rows; r++) {
    const float *row = x + r * width;
    float scale = 1 / sqrtf(dot(row, row, width) / width + eps);
#pragma omp simd
    for (long i = 0; i < width; i++) out[r * width + i] = row[i] * scale * weight[i];
  }
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
TILE vec gelu_of(vec x) {
  vec twice = 1.59576912f * (x + 0.044715f * x * x * x);
  vec small = exponential(pick(twice > 0, -twice, twice));
  return x * pick(twice > 0, (vec){0} + 1, small) / (1 + small);
}

void gelu_tanh(const float *x, long count, float *out) {
  long whole = count / LANES * LANES;
#pragma omp parallel for if (count > SHARED_WORK)
  for (long i = 0; i < whole; i += LANES) AT(out + i) = gelu_of(AT(x + i));
  for (long i = whole; i < count; i++) out[i] = gelu_of((vec){0} + x[i])[0];
}

/* `x` and `out` are (batch, tokens, heads, width). The tables have `places` rows, and repeat. */
void rotate(const float *x, long tokens, long heads, long width, const float *cosines,
            const float *sines, long places, float *out) {
#pragma omp parallel for if (tokens * heads * width > SHARED_WORK)
  for (long row = 0; row < tokens * heads; row++) {
    long place = row / heads % places * width, half = width / 2;
    const float *own = x + row * width, *c = cosines + place, *s = sines + place;
#pragma omp simd
    for (long i = 0; i < half; i++) {
      out[row * width + i] = own[i] * c[i] - own[i + half] * s[i];
      out[row * width + i + half] = own[i + half] * c[i + half] + own[i] * s[i + half];
    }
  }
}
