/* Float32 attention, one head to a thread. A head's width is a whole number of panels. */

#include "vectors.h"

#define TILE_ROWS 6
/* Queries that meet each panel in turn. */
#define BLOCK (4 * TILE_ROWS)

/* Strides are those of the batch, the head and the token. The last dimension has none. */
typedef struct { const float *data; long batch, head, token; } Tensor;
typedef struct {
  Tensor q, k, v, mask;
  long batch, heads, groups, queries, keys, width, causal;
} Call;

static const float *head_of(Tensor t, long b, long h) { return t.data + b * t.batch + h * t.head; }

/* Leaves weights that are not yet divided by their sum, and returns what to multiply them by. */
TILE float soften(float *scores, long seen, long padded) {
  for (long j = seen; j < padded; j++) scores[j] = -INFINITY;
  float top = largest(scores, padded);
  vec sums = {0};
  top = top == -INFINITY ? 0 : top;
  for (long j = 0; j < padded; j += LANES) sums += AT(scores + j) = exponential(AT(scores + j) - top);
  float sum = total(sums);
  return sum == 0 ? 0 : 1 / sum; /* as in torch, a query that sees no key gives zeros */
}

/* Memory gives several distant runs faster than one. */
#define RUNS 4
#define FOR_EACH_KEY(j, count)                                                \
  for (long first = 0, apart = (count + RUNS - 1) / RUNS; first < apart; first++) \
    for (long j = first; j < count; j += apart)

/* It never reads a masked key or its value. */
static void attend_once(const Call *c, const float *q, const float *k, const float *v,
                        const float *mask, long seen, float scale, float *scores, float *restrict out) {
  long width = c->width;
  while (mask && seen && mask[seen - 1] == -INFINITY) seen--;
  FOR_EACH_KEY(j, seen) {
    float bias = mask ? mask[j] : 0;
    scores[j] = bias == -INFINITY ? bias : dot(q, k + j * c->k.token, width) * scale + bias;
  }
  float share = soften(scores, seen, ROUND_UP(seen, LANES));
  memset(out, 0, 4 * width);
  FOR_EACH_KEY(j, seen) {
    const float weight = scores[j] * share, *value = v + j * c->v.token;
    for (long i = 0; weight != 0 && i < width; i += LANES) AT(out + i) += weight * AT(value + i);
  }
}

TILE void multiply_tile(const float *a, long stride, const float *panel, long depth, float *out,
                        long out_stride) {
  vec sums[TILE_ROWS][2] = {0};
  for (long k = 0; k < depth; k++, panel += PANEL)
    UNROLL for (int r = 0; r < TILE_ROWS; r++)
      UNROLL for (int h = 0; h < 2; h++) sums[r][h] += a[r * stride + k] * AT(panel + h * LANES);
  UNROLL for (int r = 0; r < TILE_ROWS; r++)
    UNROLL for (int h = 0; h < 2; h++) AT(out + r * out_stride + h * LANES) = sums[r][h];
}

static void attend_in_blocks(const Call *c, const float *q, const float *k, const float *v,
                             const float *mask, float scale, float *scores, float *out) {
  long width = c->width, keys = ROUND_UP(c->keys, PANEL), stride = keys + PANEL;
  float *packed_k = scores + BLOCK * stride, *packed_v = packed_k + keys * width;
  float *block = packed_v + keys * width, shares[BLOCK];
  for (long j = 0; j < keys; j++) {
    long own = MIN(j, c->keys - 1);
    float *column = packed_k + j / PANEL * PANEL * width + j % PANEL;
    for (long i = 0; i < width; i++) column[i * PANEL] = k[own * c->k.token + i];
    for (long i = 0; i < width; i += PANEL)
      memcpy(packed_v + i * keys + j * PANEL, v + own * c->v.token + i, 4 * PANEL);
  }
  for (long first = 0; first < c->queries; first += BLOCK) {
    long count = MIN(BLOCK, c->queries - first), rows = ROUND_UP(count, TILE_ROWS);
    long seen = c->causal ? MIN(first + count, c->keys) : c->keys, padded = ROUND_UP(seen, PANEL);
    for (long r = 0; r < rows; r++)
      for (long i = 0; i < width; i += LANES)
        AT(block + r * width + i) = AT(q + (first + MIN(r, count - 1)) * c->q.token + i) * scale;
    for (long j = 0; j < padded; j += PANEL)
      for (long r = 0; r < rows; r += TILE_ROWS)
        multiply_tile(block + r * width, width, packed_k + j * width, width, scores + r * stride + j, stride);
    for (long r = 0; r < count; r++) {
      float *restrict own = scores + r * stride;
      if (mask)
        for (long j = 0; j < seen; j++) own[j] += mask[(first + r) * c->mask.token + j];
      shares[r] = soften(own, c->causal ? MIN(first + r + 1, seen) : seen, padded);
    }
    for (long i = 0; i < width; i += PANEL)
      for (long r = 0; r < rows; r += TILE_ROWS)
        multiply_tile(scores + r * stride, stride, packed_v + i * keys, seen, block + r * width + i, width);
    for (long r = 0; r < count; r++)
      for (long i = 0; i < width; i += LANES)
        AT(out + (first + r) * c->heads * width + i) = AT(block + r * width + i) * shares[r];
  }
}

/* `out` is (batch, queries, heads, width). */
int attention(const Call *c, float scale, float *out) {
  long keys = ROUND_UP(c->keys, PANEL), width = c->width, few = c->queries < TILE_ROWS;
  long room = few ? keys : BLOCK * (keys + PANEL + width) + 2 * keys * width;
  int failed = 0;
#pragma omp parallel reduction(| : failed) if (c->batch * c->heads * c->queries * keys * width > SHARED_WORK)
  {
    float *scores = aligned_alloc(64, ROUND_UP(4 * room, 64));
    failed = !scores;
#pragma omp for schedule(dynamic)
    for (long pair = 0; pair < c->batch * c->heads; pair++) {
      long b = pair / c->heads, h = pair % c->heads;
      const float *q = head_of(c->q, b, h), *mask = c->mask.data ? head_of(c->mask, b, h) : 0;
      const float *k = head_of(c->k, b, h / c->groups), *v = head_of(c->v, b, h / c->groups);
      float *own = out + (b * c->queries * c->heads + h) * width;
      if (scores && !few) attend_in_blocks(c, q, k, v, mask, scale, scores, own);
      for (long i = 0; scores && few && i < c->queries; i++)
        attend_once(c, q + i * c->q.token, k, v, mask ? mask + i * c->mask.token : 0,
                    c->causal ? MIN(i + 1, c->keys) : c->keys, scale, scores, own + i * c->heads * width);
    }
    free(scores);
  }
  return failed;
}
