// Which kernels this processor can run.
#include <stdatomic.h>

#include "engine.h"

#if !defined(RELAYOUT_X86) && !defined(RELAYOUT_NEON)
#define TARGET
#include "cast_kernel.h"

const relayout_simd relayout_simd_portable = {.casts = &casts};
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
    enum { OSXSAVE = 1 << 27, F16C = 1 << 29, AVX2 = 1 << 5, VBMI = 1 << 1 };
    const unsigned f_dq_bw_vl = 1u << 16 | 1u << 17 | 1u << 30 | 1u << 31;
    enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };
    int id[4];
    __cpuid(id, 0);
    if (id[EAX] < 7) return 1;
    __cpuid(id, 1);
    if (!(id[ECX] & OSXSAVE) || !(id[ECX] & F16C)) return 1;
    unsigned long long saved = _xgetbv(0);
    __cpuidex(id, 7, 0);
    if ((saved & SAVES_YMM) != SAVES_YMM || !(id[EBX] & AVX2)) return 1;
    bool avx512 = ((unsigned)id[EBX] & f_dq_bw_vl) == f_dq_bw_vl && (id[ECX] & VBMI);
    return avx512 && (saved & SAVES_ZMM) == SAVES_ZMM ? 3 : 2;
}
#else
#include <cpuid.h>

static int count_levels(void) {
    // Clang 14 has no name for F16C.
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_F16C)) return 1;
    if (!__builtin_cpu_supports("avx2")) return 1;
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                  __builtin_cpu_supports("avx512vbmi");
    return avx512 ? 3 : 2;
}
#endif

// CPUID takes microseconds in a virtual machine, so it is asked once.
static int level_count(void) {
    static atomic_int count;
    if (atomic_load(&count) == 0) atomic_store(&count, count_levels());
    return atomic_load(&count);
}

static atomic_int current_level = -1;

const relayout_simd *relayout_current_simd(void) {
    int level = atomic_load_explicit(&current_level, memory_order_relaxed);
    if (level < 0) {
        level = level_count() - 1;
        atomic_store_explicit(&current_level, level, memory_order_relaxed);
    }
    return levels[level].simd;
}

const char *dlb_relayout_level_name(int index) {
    return index >= 0 && index < level_count() ? levels[index].name : NULL;
}

int dlb_relayout_set_level(int index) {
    if (dlb_relayout_level_name(index) == NULL) return -1;
    atomic_store_explicit(&current_level, index, memory_order_relaxed);
    return 0;
}
