// The one way to make a function of the C++ API a PyTorch op:
//
//     MOESAIC_FIELDS(RouteOptions, score, bias, ...);
//     library.declare<"route", route>("logits", "top_k", kFields, "out_weights", "out_ids");
//
// The function's type gives the schema and the code that reads PyTorch's stack, so only names are written
// here: one for each parameter after the context. A struct is flattened, and its name is put before its
// fields' names. A parameter, field or enum value that lacks a name fails to compile.
//
// Python finds the arguments of a backward op by their names (see _ops/autograd.py). So a forward op calls
// its results out_<name>, and a gradient is grad_<name of the argument or result>.
#pragma once

#include <algorithm>
#include <sstream>
#include <tuple>

#include "torch/frame.h"

namespace moesaic::torch {

inline constexpr const char* kFields = "";

template <class Struct>
struct Fields {};

// The names are looked up as members, and the structured binding compiles only if none is left out.
#define MOESAIC_FIELDS(Struct, ...)                                                    \
  template <>                                                                          \
  struct Fields<Struct> : Struct {                                                     \
    static constexpr const char* kNames = #__VA_ARGS__;                                \
    auto tie() { return std::tie(__VA_ARGS__); }                                       \
    static void count(Struct& value) { [[maybe_unused]] auto& [__VA_ARGS__] = value; } \
  }

template <class T>
concept IsStruct = requires {
  T::kNames;
};

template <class T>
using Stored = std::conditional_t<IsStruct<Fields<T>>, Fields<T>, T>;

// Specialize it with a switch that has no default, and return null after it.
#pragma GCC diagnostic error "-Wswitch"
template <class Enum>
const char* name_of(Enum value) = delete;

template <>
inline const char* name_of(Score score) {
  switch (score) {
    case Score::Softmax:
      return "softmax";
    case Score::Sigmoid:
      return "sigmoid";
    case Score::SqrtSoftplus:
      return "sqrt_softplus";
  }
  return nullptr;
}

// Python knows these by PyTorch's names. Each op accepts only some of them.
template <>
inline const char* name_of(DType value) {
  constexpr const char* kNames[] = {"torch.float32", "torch.float16",       "torch.bfloat16",
                                    "torch.float64", "torch.float8_e4m3fn", "torch.int8"};
  static_assert(std::size(kNames) == static_cast<size_t>(DType::Int8) + 1);
  return value <= DType::Int8 ? kNames[static_cast<size_t>(value)] : nullptr;
}

template <class T>
struct Unwrapped : std::type_identity<T> {};
template <class T>
struct Unwrapped<std::optional<T>> : std::type_identity<T> {};

template <class T>
constexpr const char* schema_type() {
  if constexpr (std::is_same_v<T, View>)
    return "Tensor";
  else if constexpr (std::is_same_v<T, std::optional<View>>)
    return "Tensor?";
  else if constexpr (std::is_same_v<T, std::span<const View>>)
    return "Tensor[]";
  else if constexpr (std::is_same_v<T, bool>)
    return "bool";
  else if constexpr (std::is_same_v<T, double>)
    return "float";
  else if constexpr (std::is_same_v<T, std::optional<double>>)
    return "float?";
  else if constexpr (std::is_same_v<T, std::optional<int64_t>> || std::is_same_v<T, std::optional<DType>>)
    return "int?";
  else {
    static_assert(std::is_integral_v<T> || std::is_enum_v<T>, "a struct needs MOESAIC_FIELDS");
    return "int";
  }
}

template <class T>
void add_parameter(Signature& signature, const std::string& name, T& value) {
  if constexpr (IsStruct<T>) {
    std::istringstream names(T::kNames);
    const auto next_name = [&] {
      std::string field;
      std::getline(names >> std::ws, field, ',');
      return name + field;
    };
    std::apply([&](auto&... fields) { (add_parameter(signature, next_name(), fields), ...); }, value.tie());
  } else if constexpr (std::is_same_v<T, PerToken>) {
    add_parameter(signature, name, value.scalar);
    add_parameter(signature, name + "_tensor", value.tensor);
  } else if constexpr (std::is_same_v<T, Weight>) {
    for (const char* suffix : {"", "_codes", "_scales"}) signature.add({name + suffix, "Tensor?"});
    add_parameter(signature, name + "_pow2", value.pow2);
  } else if constexpr (std::is_same_v<T, Output>) {
    signature.add({.name = name, .is_output = true});
  } else {
    Parameter parameter{name, schema_type<T>()};
    using Value = typename Unwrapped<T>::type;
    if constexpr (std::is_enum_v<Value>) {
      while (const char* choice = name_of(static_cast<Value>(parameter.choices.size())))
        parameter.choices.push_back(choice);
    }
    signature.add(std::move(parameter));
  }
}

template <class T>
void read_parameter(Frame& frame, T& value) {
  if constexpr (IsStruct<T>) {
    std::apply([&](auto&... fields) { (frame.read(fields), ...); }, value.tie());
  } else {
    frame.read(value);
  }
}

template <size_t N>
struct OpName {
  constexpr OpName(const char (&given)[N]) { std::copy_n(given, N, text); }
  char text[N]{};
};

template <class Result, class... Parameters>
std::tuple<Stored<std::remove_cvref_t<Parameters>>...> parameters_of(Result (*)(const Context&,
                                                                                Parameters...));

// Notes the message of a refusal for Python, since newer versions of PyTorch change its type.
void note_refusal(const std::invalid_argument& error);

template <OpName kName, auto kFunction>
struct Op {
  using Parameters = decltype(parameters_of(kFunction));
  static inline Signature signature;

  static auto invoke(const Context& context, const Parameters& parameters) {
    return std::apply([&](const auto&... each) { return kFunction(context, each...); }, parameters);
  }

  static void call(StableIValue* stack, uint64_t /*arguments*/, uint64_t /*results*/) {
    try {
      Frame frame(signature, stack);
      Parameters parameters;
      std::apply([&](auto&... each) { (read_parameter(frame, each), ...); }, parameters);
      frame.run([&](const Context& context) { return invoke(context, parameters); });
    } catch (const std::invalid_argument& error) {
      note_refusal(error);
      throw;
    }
  }
};

class Library {
 public:
  struct Entry {
    const Signature* signature;
    BoxedFunction function;
  };

  template <OpName kName, auto kFunction, class... Names>
  Signature& declare(Names... names) {
    using Declared = Op<kName, kFunction>;
    typename Declared::Parameters parameters;
    static_assert(sizeof...(Names) == std::tuple_size_v<decltype(parameters)>,
                  "name each parameter after the context");
    Signature& signature = Declared::signature = Signature(kName.text);
    std::apply([&](auto&... each) { (add_parameter(signature, names, each), ...); }, parameters);
    if constexpr (!std::is_void_v<decltype(Declared::invoke({}, parameters))>) signature.set_returns_int();
    entries_.push_back({&signature, Declared::call});
    return signature;
  }

  const std::vector<Entry>& entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
};

void declare_routing(Library& library);
void declare_losses(Library& library);
void declare_quantize(Library& library);
void declare_experts(Library& library);
void declare_norm(Library& library);
void declare_attention(Library& library);
void declare_mhc(Library& library);
void declare_log_probs(Library& library);

}  // namespace moesaic::torch
