// Macro: ELEMENT, the dtype of a kernel's inputs.
#pragma once
#include "common/numbers.cuh"

using Element = ELEMENT;
using Sum = Arithmetic<Element>::type;
