#include <Python.h>

#include "kernels.h"

int host_value() { return HOST_VALUE; }
