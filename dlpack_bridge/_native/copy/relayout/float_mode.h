// A thread may have been told to flush subnormals to zero, to round another way or to trap. A cast
// sets the default mode while it runs. Its kernels are called through pointers, so the compiler
// cannot move their arithmetic past the change.
#ifndef DLB_RELAYOUT_FLOAT_MODE_H
#define DLB_RELAYOUT_FLOAT_MODE_H

#include "engine.h"

#if defined(RELAYOUT_X86)
typedef unsigned float_mode;
enum { DEFAULT_MODE = 0x1f80, RAISED_FLAGS = 0x3f };

ALWAYS_INLINE float_mode enter_default_mode(void) {
    const float_mode mode = _mm_getcsr();
    if ((mode & ~RAISED_FLAGS) != DEFAULT_MODE) _mm_setcsr(DEFAULT_MODE);
    return mode;
}

ALWAYS_INLINE void restore_mode(float_mode mode) {
    if ((mode & ~RAISED_FLAGS) != DEFAULT_MODE) _mm_setcsr(mode);
}
#elif defined(RELAYOUT_NEON) && defined(__GNUC__)
typedef uint64_t float_mode;

ALWAYS_INLINE float_mode enter_default_mode(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    if (mode != 0) __asm__ volatile("msr fpcr, xzr" : : : "memory");
    return mode;
}

ALWAYS_INLINE void restore_mode(float_mode mode) {
    if (mode != 0) __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#include <fenv.h>

typedef fenv_t float_mode;

ALWAYS_INLINE float_mode enter_default_mode(void) {
    float_mode mode;
    fegetenv(&mode);
    fesetenv(FE_DFL_ENV);
    return mode;
}

ALWAYS_INLINE void restore_mode(float_mode mode) {
    fesetenv(&mode);
}
#endif

#endif
