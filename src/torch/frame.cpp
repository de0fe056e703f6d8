#include "torch/frame.h"

namespace moesaic::torch {

std::atomic<bool> poisons_allocations = false;
std::atomic<bool> measures_workspace = false;

Frame::Frame(const Signature& signature, StableIValue* stack)
    : signature_(signature), parameter_(signature.parameters().data()), stack_(stack), unread_(stack) {
  arguments_.reserve(16);
}

std::optional<StableIValue> Frame::next_optional() {
  const std::unique_ptr<StableIValue> boxed(std::bit_cast<StableIValue*>(next()));
  return boxed ? std::optional(*boxed) : std::nullopt;
}

Inspected Frame::view_of(StableIValue value, const Parameter& parameter) {
  const Tensor& tensor = arguments_.emplace_back(std::bit_cast<AtenTensorHandle>(value));
  try {
    Inspected inspected = inspect(tensor, parameter.written);
    if (first_dtype_ < 0) first_dtype_ = inspected.dtype;
    // As for PyTorch's dispatcher, one tensor on a GPU makes it a call for that GPU.
    if (context_.device.kind == Device::Kind::Cpu) context_.device = inspected.view.device;
    return inspected;
  } catch (const std::exception& error) {
    if (refusal_.empty()) refusal_ = signature_.name() + (": " + parameter.name) + error.what();
    return {};
  }
}

void Frame::read(std::optional<View>& view) {
  const Parameter& parameter = next_parameter();
  if (const auto value = next_optional()) view = view_of(*value, parameter).view;
}

void Frame::read(std::span<const View>& views) {
  const Parameter& parameter = next_parameter();
  auto* list = std::bit_cast<StableListHandle>(next());
  size_t size = 0;
  abi().torch_list_size(list, &size);
  std::vector<View>& items = lists_.emplace_front();
  items.reserve(size);
  for (size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    abi().torch_list_get_item(list, i, &item);
    items.push_back(view_of(item, parameter).view);
  }
  abi().torch_delete_list(list);
  views = items;
}

void Frame::read(PerToken& option) {
  const Parameter& named = *parameter_;
  read(option.scalar);
  next_parameter();
  if (const auto value = next_optional()) option.tensor = view_of(*value, named).view;
}

// With codes, the first tensor is the master. So in either case it is the one that gets the gradient.
void Frame::read(Weight& weight) {
  std::optional<View> trained;
  std::optional<View> codes;
  read(trained);
  read(codes);
  read(weight.scales);
  read(weight.pow2);
  weight.values = codes.value_or(trained.value_or(View{}));
  if (codes) weight.master = trained;
}

void Frame::read(Output& output) {
  const Parameter& parameter = next_parameter();
  if (parameter.written) {
    const Inspected given = view_of(next(), parameter);
    output.view = given.view;
    output.padded = given.padded;
    return;
  }
  Result& result = results_.at(result_count_++) = {this, parameter.optional};
  if (parameter.optional && !decode<bool>(next())) return;
  output.allocate = allocate_output;
  output.state = &result;
  output.padded = true;
}

void Frame::start() {
  if (!refusal_.empty()) throw std::invalid_argument(refusal_);
  context_.workspace = {.allocate = allocate_scratch, .state = this, .release = release_scratch};
  if (context_.device.kind == Device::Kind::Cuda) {
    check(abi().aoti_torch_get_current_cuda_stream(context_.device.index, &context_.stream),
          "give the current stream");
    return;
  }
  uint32_t threads = 1;
  check(abi().torch_get_num_threads(&threads), "count its threads");
  context_.threads = static_cast<int>(threads);
  context_.parallel_for = [](int64_t count, Context::Body body, void* state) {
    check(abi().torch_parallel_for(0, count, 1, body, state), "run a parallel loop");
  };
}

void Frame::use_exact_workspace(size_t bytes) { context_.workspace = {allocate_scratch(this, bytes), bytes}; }

void* Frame::new_tensor(const View& layout, Tensor& into) {
  void* data = allocate(layout, first_dtype_, into);
  if (poisons_allocations) poison(context_, data, layout);
  return data;
}

void* Frame::allocate_output(void* result, const View& layout) {
  auto* into = static_cast<Result*>(result);
  return into->frame->new_tensor(layout, into->tensor);
}

void* Frame::allocate_scratch(void* frame, size_t bytes) {
  auto* self = static_cast<Frame*>(frame);
  auto& [data, tensor] = self->scratch_.emplace_back();
  return data = self->new_tensor(
             View::dense(nullptr, DType::UInt8, {static_cast<int64_t>(bytes)}, self->context_.device),
             tensor);
}

// PyTorch's allocator keeps a freed block safe for what is still queued in this stream.
void Frame::release_scratch(void* frame, void* block) {
  std::erase_if(static_cast<Frame*>(frame)->scratch_,
                [&](const auto& entry) { return entry.first == block; });
}

void Frame::return_outputs() {
  for (int i = 0; i < result_count_; ++i) {
    const auto handle = std::bit_cast<StableIValue>(results_[i].tensor.release());
    // PyTorch takes an optional value in a box on the heap, and frees it.
    stack_[i] =
        results_[i].optional && handle != 0 ? std::bit_cast<StableIValue>(new StableIValue(handle)) : handle;
  }
}

}  // namespace moesaic::torch
