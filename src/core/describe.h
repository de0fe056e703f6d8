// Values as error messages show them.
#pragma once

#include <string>
#include <type_traits>

#include "moesaic/core.h"

namespace moesaic {

std::string describe(DType dtype);
std::string describe(const Dims& dims);
std::string describe(Device device);
std::string describe(double number);
inline std::string describe(const char* text) { return text; }
inline std::string describe(const std::string& text) { return text; }
template <class Integer, class = std::enable_if_t<std::is_integral_v<Integer>>>
std::string describe(Integer number) {
  return std::to_string(number);
}

}  // namespace moesaic
