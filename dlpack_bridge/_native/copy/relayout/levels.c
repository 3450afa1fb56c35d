// Which kernels this processor can run.
#include <stdatomic.h>

#include "engine.h"

#if !defined(RELAYOUT_X86) && !defined(RELAYOUT_NEON)
const relayout_simd relayout_simd_portable = {0};
#endif

static const struct {
    const char *name;
    const relayout_simd *simd;
} levels[] = {
    {"portable", &relayout_simd_portable},
#ifdef RELAYOUT_X86
    {"avx2", &relayout_simd_avx2},
    {"avx512", &relayout_simd_avx512},
#endif
};

#if !defined(RELAYOUT_X86)
static int count_levels(void) {
    return 1;
}
#elif defined(_MSC_VER)
#include <intrin.h>

TARGET_FEATURES("xsave") static int count_levels(void) {
    enum { EAX, EBX, ECX, EDX };
    enum { OSXSAVE = 1 << 27, AVX2 = 1 << 5, AVX512_F_BW = 1 << 16 | 1 << 30, VBMI = 1 << 1 };
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    int id[4];
    __cpuid(id, 0);
    if (id[EAX] < 7) return 1;
    __cpuid(id, 1);
    if (!(id[ECX] & OSXSAVE)) return 1;
    unsigned long long saved = _xgetbv(0);
    __cpuidex(id, 7, 0);
    if ((saved & SAVES_YMM) != SAVES_YMM || !(id[EBX] & AVX2)) return 1;
    bool avx512 = (id[EBX] & AVX512_F_BW) == AVX512_F_BW && (id[ECX] & VBMI);
    return avx512 && (saved & SAVES_ZMM) == SAVES_ZMM ? 3 : 2;
}
#else
static int count_levels(void) {
    if (!__builtin_cpu_supports("avx2")) return 1;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512vbmi");
    return avx512 ? 3 : 2;
}
#endif

static atomic_int current_level = -1;

const relayout_simd *relayout_current_simd(void) {
    int level = atomic_load_explicit(&current_level, memory_order_relaxed);
    if (level < 0) {
        level = count_levels() - 1;
        atomic_store_explicit(&current_level, level, memory_order_relaxed);
    }
    return levels[level].simd;
}

const char *dlb_relayout_level_name(int index) {
    return index >= 0 && index < count_levels() ? levels[index].name : NULL;
}

int dlb_relayout_set_level(int index) {
    if (dlb_relayout_level_name(index) == NULL) return -1;
    atomic_store_explicit(&current_level, index, memory_order_relaxed);
    return 0;
}
