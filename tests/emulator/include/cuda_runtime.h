#pragma once

#include "cuda_runtime_api.h"

// A failed assertion in a kernel fails its launch, and not the process.
#define __assert_fail emulated_assert_fail
extern "C" [[noreturn]] void emulated_assert_fail(const char*, const char*, unsigned,
                                                  const char*) noexcept;
