/* Which vector instructions the processor has, for the kernels that Zig's clang builds on Windows.
 *
 * clang compiles `target_clones` and `__builtin_cpu_supports` into tests of the bits of
 * `__cpu_model`, which the compiler's runtime library is meant to fill in. Zig's leaves them all
 * zero, so every kernel would run at the baseline width. These definitions take its place.
 */

#ifdef __x86_64__
#include <cpuid.h>

/* The layout and the bits are those of libgcc. The kernels ask about no other features. */
struct {
    unsigned vendor, type, subtype, features[1];
} __cpu_model;
enum { HAS_AVX2 = 1 << 10, HAS_FMA = 1 << 14, HAS_AVX512F = 1 << 15 };

/* The registers that the operating system must save when it switches threads, as bits of XCR0. */
enum { AVX_STATE = 0x06, AVX512_STATE = 0xE6 };

/* Called before every choice of a clone. `detect_features` has already run, at load time. */
int __cpu_indicator_init(void) { return 0; }

__attribute__((constructor)) static void detect_features(void) {
    unsigned a, b, c, d, saved;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return;
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if ((saved & AVX_STATE) != AVX_STATE) return;
    if (c & bit_FMA) __cpu_model.features[0] |= HAS_FMA;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return;
    if (b & bit_AVX2) __cpu_model.features[0] |= HAS_AVX2;
    if ((b & bit_AVX512F) && (saved & AVX512_STATE) == AVX512_STATE)
        __cpu_model.features[0] |= HAS_AVX512F;
}
#endif
