// What the processor can run. Python asks the generic library before it opens a wider one.
#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "export.h"

namespace kernproof {
namespace {

bool host_supports([[maybe_unused]] std::string_view isa) {
#if defined(__x86_64__)
  // These also ask whether the operating system saves the wide registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("f16c") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  // The library is built for Armv8.2, which every core with the dot product has.
  if (isa == "neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return isa == "generic";
}

}  // namespace

KERNPROOF_EXPORT(host_supports)

}  // namespace kernproof
