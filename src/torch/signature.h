// An op's parameters, in the order of the C++ function's, with its structs flattened.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

namespace moesaic::torch {

struct Parameter {
  std::string name;
  std::string type;                  // as a schema spells it
  std::vector<const char*> choices;  // the names of an enum's values
  bool is_output = false;
  bool optional = false;
  bool written = false;
};

class Signature {
 public:
  explicit Signature(const char* name = "") : name_(name) {}

  // These outputs are made only if the argument `with_<name>` is true, and are None otherwise.
  Signature& optional(std::initializer_list<const char*> outputs);
  // These tensors are written in place. An output among them becomes an argument.
  Signature& writes(std::initializer_list<const char*> tensors);

  void add(Parameter parameter) { parameters_.push_back(std::move(parameter)); }
  void set_returns_int() { returns_int_ = true; }

  const char* name() const { return name_; }
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // What follows the name in a schema.
  std::string schema() const;
  // {"score": ["softmax", ...], ...}
  std::string choices_as_json() const;

 private:
  Parameter& find(const std::string& name);

  const char* name_;
  std::vector<Parameter> parameters_;
  bool returns_int_ = false;
};

}  // namespace moesaic::torch
