// The CUDA runtime's wheel has its headers, but not the compiler's `crt` folder that they include.
// This stands in for it, for host code, where CUDA's qualifiers mean nothing. A toolkit's headers
// find their own first.
#pragma once

#define __host__
#define __device__
#define __global__
#define __device_builtin__
#define __cudart_builtin__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#define CUDARTAPI
#define CUDARTAPI_CDECL
