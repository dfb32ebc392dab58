// An argument that a call omits keeps its name, with this type and no bytes. So a misspelt name does not compile.
#pragma once
#include "include/types.cuh"

struct Absent {};
template <class T> constexpr bool PRESENT = !SAME<const T, const Absent>;
