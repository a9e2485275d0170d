// The macros with which the binding of a build.toml project registers its operators.
#pragma once

#include "../namespace.h"

// torch's own macros paste their first argument as it is written. One more level of macros turns
// TORCH_EXTENSION_NAME into the name that it stands for.
#define TORCH_LIBRARY_EXPAND(space, ...) TORCH_LIBRARY(space, __VA_ARGS__)
#define TORCH_LIBRARY_IMPL_EXPAND(space, ...) TORCH_LIBRARY_IMPL(space, __VA_ARGS__)
#define STABLE_TORCH_LIBRARY_EXPAND(space, ...) STABLE_TORCH_LIBRARY(space, __VA_ARGS__)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(space, ...) STABLE_TORCH_LIBRARY_IMPL(space, __VA_ARGS__)

// _ops.py has torch load the library, so it needs no entry point for Python and works with any version of it.
#define REGISTER_EXTENSION(space)
