// A wheel on torch's stable ABI serves every Python, so it is built without Python's headers and cannot call Python.
// Some bindings still include this file. They get the standard headers that Python documents it to include.
#pragma once

#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
