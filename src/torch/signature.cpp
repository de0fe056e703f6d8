#include "torch/signature.h"

#include <algorithm>
#include <stdexcept>

namespace moesaic::torch {
namespace {

void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

std::string quoted(const std::string& text) { return '"' + text + '"'; }

}  // namespace

Parameter& Signature::find(const std::string& name) {
  const auto found = std::find_if(parameters_.begin(), parameters_.end(),
                                  [&](const Parameter& each) { return each.name == name; });
  if (found == parameters_.end())
    throw std::logic_error("the declaration of " + (name_ + (" has no parameter " + name)));
  return *found;
}

Signature& Signature::optional(std::initializer_list<const char*> outputs) {
  for (const char* name : outputs) find(name).optional = true;
  return *this;
}

Signature& Signature::writes(std::initializer_list<const char*> tensors) {
  for (const char* name : tensors) find(name).written = true;
  return *this;
}

std::string Signature::schema() const {
  std::string arguments;
  std::string results;
  char alias = 'a';
  for (const Parameter& parameter : parameters_) {
    if (parameter.written) {
      append(arguments, std::string("Tensor(") + alias++ + "!) " + parameter.name);
    } else if (!parameter.is_output) {
      append(arguments, parameter.type + " " + parameter.name);
    } else {
      if (parameter.optional) append(arguments, "bool with_" + parameter.name);
      append(results, (parameter.optional ? "Tensor? " : "Tensor ") + parameter.name);
    }
  }
  if (returns_int_) append(results, "int result");
  return "(" + arguments + ") -> (" + results + ")";
}

std::string Signature::choices_as_json() const {
  std::string entries;
  for (const Parameter& parameter : parameters_) {
    std::string names;
    for (const char* name : parameter.choices) append(names, quoted(name));
    if (!names.empty()) append(entries, quoted(parameter.name) + ": [" + names + "]");
  }
  return "{" + entries + "}";
}

}  // namespace moesaic::torch
