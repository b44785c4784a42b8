#include <float.h>
#include <math.h>
#include <stdint.h>

void quantize(const float* x, int8_t* codes, float* scales, int64_t rows, int64_t width) {
  for (int64_t row = 0; row < rows; ++row, x += width, codes += width) {
    float amax = 0;
    for (int64_t i = 0; i < width; ++i) amax = fmaxf(amax, fabsf(x[i]));
    scales[row] = fmaxf(amax / 127, FLT_MIN);
    for (int64_t i = 0; i < width; ++i) codes[i] = (int8_t)lrintf(x[i] / scales[row]);
  }
}
