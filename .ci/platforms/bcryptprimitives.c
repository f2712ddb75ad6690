/* Libraries written in Rust, such as CVXPY's solver Clarabel, take random bytes from this DLL of
   Windows. Wine 8 lacks it, but has an older function that does the same. */

#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *bytes, SIZE_T size)
{
    return RtlGenRandom(bytes, (ULONG)size);
}
