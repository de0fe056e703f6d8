#include <array>

#include "core/call.h"
#include "moesaic/routing.h"
#include "support.h"

namespace moesaic::testing {
namespace {

// Every code decodes to a value that encodes to it again, and midpoints go to the even neighbour.
template <class Decode, class Encode>
void expect_rounds_to_even(uint32_t largest, const Decode& decode, const Encode& encode) {
  for (uint32_t code = 0; code < largest; ++code) {
    const float middle = decode(code) / 2 + decode(code + 1) / 2;
    ASSERT_EQ(encode(decode(code)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, 0.F)), code);
    ASSERT_EQ(encode(std::nextafter(middle, kInfinity)), code + 1);
  }
}

TEST(Formats, RoundToNearestEven) {
  expect_rounds_to_even(
      0x7e, [](uint32_t code) { return decode_e4m3<float>(code); },
      [](float value) { return encode_e4m3(value); });
  expect_rounds_to_even(
      0x7bff, [](uint32_t code) { return decode_half<float>(code); },
      [](float value) { return encode_half(value); });
  expect_rounds_to_even(
      0x7f7f, [](uint32_t code) { return bit_cast<float>(code << 16); },
      [](float value) { return encode_bfloat16(value); });
  EXPECT_EQ(decode_e4m3<float>(0x7e), 448);
  EXPECT_EQ(decode_e4m3<float>(1), 0x1p-9F);
  EXPECT_EQ(decode_half<float>(0x7bff), 65504);
  EXPECT_EQ(encode_half(65520.F), 0x7c00U);
}

TEST(Call, CopiesWhatItCannotReadInPlace) {
  const Tensor logits = Tensor::normal(DType::Float32, {5, 7});
  Tensor columns(DType::Float32, {7, 5});
  for (int i = 0; i < 35; ++i) columns.data<float>()[i % 7 * 5 + i / 7] = logits.data<float>()[i];
  const View transposed{columns.view.data, DType::Float32, {}, {5, 7}, {1, 5}};
  Tensor expected, weights, ids;
  run([&](const Context& c) { route(c, logits.view, 2, {}, expected.out(), ids.out()); });
  run([&](const Context& c) { route(c, transposed, 2, {}, weights.out(), ids.out()); });
  EXPECT_TRUE(weights == expected);
  EXPECT_THROW(route(Context::cpu(), transposed, 2, {}, weights.out(), ids.out()), std::invalid_argument);
}

TEST(Call, RefusesAWrongOutputBeforeWritingAny) {
  const Tensor logits = Tensor::normal(DType::Float32, {5, 7});
  const Tensor weights(DType::Float32, {5, 2});
  const Tensor wide_ids(DType::Int64, {5, 2});
  expect_refused("ids", [&](const Context& c) { route(c, logits.view, 2, {}, weights.view, wide_ids.view); });
  expect_refused("ids", [&](const Context& c) { route(c, logits.view, 2, {}, weights.view, {}); });
  EXPECT_TRUE(weights == Tensor(DType::Float32, {5, 2}));
}

TEST(Call, RefusesBrokenViews) {
  Tensor weights, ids;
  const auto refused = [&](const View& logits) {
    expect_refused("logits", [&](const Context& c) { route(c, logits, 1, {}, weights.out(), ids.out()); });
  };
  const float values[4] = {};
  refused(View::dense(nullptr, DType::Float32, {1, 4}));
  refused(View::dense(values, DType::Float32, {-1, 4}));
  refused(View::dense(values, DType::Float32, {1, 4}, Device::cuda()));
  refused({const_cast<float*>(values), DType::Float32, {}, {1, 4}, {1}});
}

TEST(Call, RefusesAnOutputThatOverlaps) {
  const Tensor logits = Tensor::normal(DType::Float32, {5, 7});
  const Tensor weights(DType::Float32, {5, 2});
  const Tensor ids(DType::Int32, {5, 2});
  const View in_logits = View::dense(logits.data<float>() + 20, DType::Float32, {5, 2});
  const View in_weights = View::dense(weights.view.data, DType::Int32, {5, 2});
  expect_refused("overlap", [&](const Context& c) { route(c, logits.view, 2, {}, in_logits, ids.view); });
  expect_refused("overlap",
                 [&](const Context& c) { route(c, logits.view, 2, {}, weights.view, in_weights); });
}

// As an operation that calls another does. Returns the three blocks.
std::array<char*, 3> take_nested_scratch(const Context& context) {
  Call outer(context, "outer");
  char* kept = outer.scratch<char>(1000);
  char* first = Call(context, "first").scratch<char>(3000);
  char* second = Call(context, "second").scratch<char>(2000);
  return {kept, first, second};
}

TEST(Arena, NestedCallsShareOneBufferAndGiveTheirPartBack) {
  Context context = Context::cpu();
  const size_t bytes = workspace_bytes(context, take_nested_scratch);
  EXPECT_GE(bytes, 4000U);
  EXPECT_LT(bytes, 5000U);
  std::vector<char> buffer(bytes);
  context.workspace = {buffer.data(), buffer.size()};
  const auto [kept, first, second] = take_nested_scratch(context);
  EXPECT_GE(kept, buffer.data());
  EXPECT_GE(first, kept + 1000);
  EXPECT_LE(first + 3000, buffer.data() + bytes);
  EXPECT_EQ(second, first);
  context.workspace.bytes = 3500;
  EXPECT_THROW(take_nested_scratch(context), std::invalid_argument);
}

TEST(Call, ExplainsABuildWithoutCuda) {
  if (cuda_unavailable_reason().find("built without CUDA") == std::string::npos)
    GTEST_SKIP() << "this build has CUDA";
  const float values[4] = {};
  const View logits = View::dense(values, DType::Float32, {1, 4}, Device::cuda());
  Tensor weights, ids;
  expect_refused("built without CUDA", [&](Context c) {
    c.device = Device::cuda();
    route(c, logits, 1, {}, weights.out(), ids.out());
  });
}

}  // namespace
}  // namespace moesaic::testing
