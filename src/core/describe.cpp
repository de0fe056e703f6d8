#include "core/describe.h"

#include <cstdio>

#include "core/formats.h"

namespace moesaic {

std::string describe(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "float8_e4m3fn",
                                    "int8",    "uint8",   "int16",    "uint16",  "int32",
                                    "uint32",  "int64",   "bool"};
  static_assert(std::size(kNames) == static_cast<size_t>(DType::Opaque1));
  return dtype < DType::Opaque1 ? kNames[static_cast<int>(dtype)]
                                : "another dtype of " + describe(size_of(dtype)) + " bytes";
}

std::string describe(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.rank(); ++axis) text += (axis == 0 ? "" : ", ") + describe(dims[axis]);
  return text + "]";
}

std::string describe(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : "cuda:" + describe(device.index);
}

std::string describe(double number) {
  char text[32];
  return {text, static_cast<size_t>(std::snprintf(text, sizeof(text), "%g", number))};
}

}  // namespace moesaic
