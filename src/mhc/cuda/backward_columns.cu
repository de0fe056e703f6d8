// The gradients of the residual and of fn, in one read of the residual. Threads keep their columns of fn and
// of its gradient in registers while they walk a chunk of tokens.
#include "cuda/async.cuh"
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kThreads = 128;

struct ColumnShare {
  int stream;
  int first_column;
  int64_t chunk;
  int64_t begin;
  int64_t end;

  // Streams vary fastest, so that the blocks that share the layer input's gradient run together.
  __device__ __forceinline__ ColumnShare(const MhcPreBackwardTask& task, int span) {
    const int spans = (task.shape.hidden + span - 1) / span;
    stream = blockIdx.x % task.shape.streams;
    first_column = blockIdx.x / task.shape.streams % spans * span;
    chunk = blockIdx.x / task.shape.streams / spans;
    begin = chunk * task.chunk_tokens;
    end = min(begin + task.chunk_tokens, task.shape.tokens);
  }
  __device__ __forceinline__ float* partial(const MhcPreBackwardTask& task, int row) const {
    return task.fn_partials + task.shape.offset(chunk * task.gates.rows + row, stream);
  }
};

// A thread per column, in float32. kRows bounds the rows of fn.
template <int kRows>
__global__ void __launch_bounds__(kThreads) general_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  constexpr int kTile = 8;
  __shared__ alignas(16) float projections[kTile][kRows];
  await_inputs();
  const MhcShape& shape = task.shape;
  const int rows = task.gates.rows;
  const ColumnShare share(task, kThreads);
  const bool present = share.first_column + threadIdx.x < shape.hidden;
  const int column = present ? share.first_column + threadIdx.x : 0;
  float fn[kRows];
  float grad_fn[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    fn[row] = row < rows ? task.gates.fn[shape.offset(row, share.stream) + column] : 0;

  for (int64_t first = share.begin; first < share.end; first += kTile) {
    __syncthreads();
    for (int i = threadIdx.x; i < kTile * kRows; i += kThreads) {
      const bool used = first + i / kRows < share.end && i % kRows < rows;
      projections[i / kRows][i % kRows] =
          used ? task.terms[(first + i / kRows) * task.terms_width() + i % kRows] : 0;
    }
    float values[kTile];
    float grads[kTile];
    with_float_type(shape.dtype, [&](auto type) {
      using T = decltype(type);
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        const int64_t token = min(first + t, share.end - 1);
        const float* terms = task.terms + token * task.terms_width() + rows;
        values[t] = to_float(task.residual.at<T>(token, share.stream)[column]);
        grads[t] =
            task.grad_through.rows ? to_float(task.grad_through.at<T>(token, share.stream)[column]) : 0;
        grads[t] =
            fmaf(terms[shape.streams], values[t],
                 fmaf(terms[share.stream], to_float(task.collapsed_gradient<T>(token)[column]), grads[t]));
      }
    });
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        grads[t] = fmaf(projections[t][row], fn[row], grads[t]);
        grad_fn[row] = fmaf(projections[t][row], values[t], grad_fn[row]);
      }
      if (present && first + t < share.end)
        store_float(task.grad_residual, shape.dtype, shape.offset(first + t, share.stream) + column,
                    grads[t]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (present && row < rows) share.partial(task, row)[column] = grad_fn[row];
  }
}

// Both products on the tensor cores, for 128 columns of one stream and 16 tokens at a time. Tiles come and go
// through shared memory in whole cache lines. A warp owns 32 columns; lane 4g + q holds 8 of them, for tokens
// g and g + 8, and word e of those 8 belongs to the e-th 8-column matrix.
class TunedColumns {
 public:
  static constexpr int kSpan = 128;
  static constexpr int kTile = 16;
  static constexpr int kRing = 3;
  using Piece = Vector<BFloat16>;
  struct Slot {
    Piece values[kTile][kSpan / 8];
    Piece collapsed[kTile][kSpan / 8];
    Piece through[kTile][kSpan / 8];  // becomes the result
    float terms[kTile][36];           // 4 more than needed, against bank conflicts
  };

  __device__ __forceinline__ TunedColumns(const MhcPreBackwardTask& task, Slot* ring)
      : task_(task),
        ring_(ring),
        share_(task, kSpan),
        g_(lane_id() / 4),
        q_(lane_id() % 4),
        warp_column_(share_.first_column + threadIdx.x / kWarp * 32) {}

  __device__ __forceinline__ void run() {
    const int tiles = static_cast<int>(ceil_div(share_.end - share_.begin, kTile));
    for (int i = 0; i < kRing - 1; ++i) fetch(i);
    load_weights();
    for (int i = 0; i < tiles; ++i) {
      await_copies<kRing - 2>();
      __syncthreads();
      fetch(i + kRing - 1);
      Slot& slot = ring_[i % kRing];
      const Piece values[2] = {slot.values[g_][own_piece(g_)], slot.values[g_ + 8][own_piece(g_ + 8)]};
      residual_gradient(slot, values);
      add_fn_gradient(slot, values);
      __syncthreads();
      for_each_piece(i, [&](int t, int piece, int64_t token, int column, bool present) {
        if (present)
          slot.through[t][piece].store(static_cast<BFloat16*>(task_.grad_residual) +
                                       task_.shape.offset(token, share_.stream) + column);
      });
    }
    store_fn_gradient();
  }

 private:
  // Odd tokens swap the halves of each 128 bytes, so that two tokens' fragments fall in different banks.
  static __device__ __forceinline__ int swizzled(int t, int piece) { return piece ^ (t % 2 * 4); }
  __device__ __forceinline__ int own_piece(int t) const { return swizzled(t, threadIdx.x / kWarp * 4 + q_); }

  template <class Body>
  __device__ __forceinline__ void for_each_piece(int tile, const Body& body) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int t = half * 8 + threadIdx.x / 16;
      const int64_t token = share_.begin + tile * kTile + t;
      const int column = share_.first_column + threadIdx.x % 16 * 8;
      const bool present = token < share_.end && column < task_.shape.hidden;
      body(t, swizzled(t, threadIdx.x % 16), present ? token : 0, present ? column : 0, present);
    }
  }

  __device__ __forceinline__ void fetch(int tile) {
    Slot& slot = ring_[tile % kRing];
    const bool through = static_cast<bool>(task_.grad_through.rows);
    for_each_piece(tile, [&](int t, int piece, int64_t token, int column, bool present) {
      const BFloat16* values = task_.residual.at<BFloat16>(token, share_.stream) + column;
      copy_async<Reuse::Never>(&slot.values[t][piece], values, present);
      copy_async<Reuse::Soon>(&slot.collapsed[t][piece], task_.collapsed_gradient<BFloat16>(token) + column,
                              present);
      if (through)
        copy_async<Reuse::Never>(&slot.through[t][piece],
                                 task_.grad_through.at<BFloat16>(token, share_.stream) + column, present);
    });
    const int64_t token = share_.begin + tile * kTile + threadIdx.x / 8;
    const int term = threadIdx.x % 8 * 4;
    const bool present = token < share_.end && term < task_.terms_width();
    copy_async<Reuse::Soon>(&slot.terms[threadIdx.x / 8][term],
                            task_.terms + (present ? token * task_.terms_width() + term : 0), present);
    commit_copies();
  }

  // The head has 4 rows; the others count as zeros.
  __device__ __forceinline__ float projection(const Slot& slot, int t, int row) const {
    return row < task_.gates.rows ? slot.terms[t][row] : 0;
  }
  // Of position g of the e-th 8-column matrix.
  __device__ __forceinline__ int matrix_column(int e) const {
    return warp_column_ + g_ / 2 * 8 + 2 * e + g_ % 2;
  }

  __device__ __forceinline__ void load_weights() {
#pragma unroll
    for (int i = 0; i < 4 * 3; ++i) {
      const int row = i % 3 * 8 + 2 * q_;
      const int column = matrix_column(i / 3);
      const bool present = row < task_.gates.rows && column < task_.shape.hidden;
      const auto weight = [&](int r) {
        return present ? task_.gates.fn[task_.shape.offset(r, share_.stream) + column] : 0;
      };
      const SplitPair pair(weight(row), weight(row + 1));
      fn_[i / 3][i % 3][0] = pair.low;
      fn_[i / 3][i % 3][1] = pair.high;
    }
  }

  __device__ __forceinline__ void residual_gradient(Slot& slot, const Piece (&values)[2]) const {
    float sums[4][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int t = g_ + 8 * half;
      const Piece collapsed = slot.collapsed[t][own_piece(t)];
      const Piece through = task_.grad_through.rows ? slot.through[t][own_piece(t)] : Piece{};
      const float weight = slot.terms[t][task_.gates.rows + share_.stream];
      const float gain = slot.terms[t][task_.gates.rows + 4];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        sums[i / 2][2 * half + i % 2] = fmaf(gain, values[half][i], fmaf(weight, collapsed[i], through[i]));
    }
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // The first 8 columns of this matrix hold the high parts of 8 terms, and the other 8 their low parts.
      const auto pair = [&](int t) {
        return SplitPair(projection(slot, t, 8 * k + 2 * q_), projection(slot, t, 8 * k + 2 * q_ + 1));
      };
      const SplitPair upper = pair(g_), lower = pair(g_ + 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint32_t weights = fn_[i % 4][k][i / 4];
        mma_bfloat16(sums[i % 4], {upper.high, lower.high, upper.low, lower.low}, weights, weights);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      slot.through[g_ + 8 * half][own_piece(g_ + 8 * half)] =
          Piece::generate([&](int i) { return sums[i / 2][2 * half + i % 2]; });
    }
  }

  __device__ __forceinline__ void add_fn_gradient(const Slot& slot, const Piece (&values)[2]) {
    uint32_t columns[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      columns[i / 4][i % 4] = transpose_8x8(values[i % 4 / 2].words[i / 4 * 2 + i % 2]);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const auto pair = [&](int t) {
        return SplitPair(projection(slot, t, 8 * k + g_), projection(slot, t + 1, 8 * k + g_));
      };
      const SplitPair early = pair(2 * q_), late = pair(2 * q_ + 8);
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        mma_bfloat16(grad_fn_[m][k], columns[m], early.low, late.low);
        mma_bfloat16(grad_fn_[m][k], columns[m], early.high, late.high);
      }
    }
  }

  __device__ __forceinline__ void store_fn_gradient() const {
#pragma unroll
    for (int i = 0; i < 2 * 3 * 4; ++i) {
      const int m = i / 12, k = i / 4 % 3, c = i % 4;
      const int row = 8 * k + 2 * q_ + c % 2;
      const int column = matrix_column(2 * m + c / 2);
      if (row < task_.gates.rows && column < task_.shape.hidden)
        share_.partial(task_, row)[column] = grad_fn_[m][k][c];
    }
  }

  const MhcPreBackwardTask& task_;
  Slot* ring_;
  const ColumnShare share_;
  const int g_;
  const int q_;
  const int warp_column_;
  uint32_t fn_[4][3][2];
  float grad_fn_[2][3][4] = {};
};

__global__ void __launch_bounds__(kThreads, 4) tuned_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  __shared__ TunedColumns::Slot ring[TunedColumns::kRing];
  await_inputs();
  TunedColumns(task, ring).run();
}

}  // namespace

void launch_column_gradients(const Context& context, const MhcPreBackwardTask& task) {
  static_assert(TunedColumns::kSpan == kThreads);
  const auto general = task.gates.rows <= 24 ? general_kernel<24> : general_kernel<kMostProjections>;
  launch(context, task.shape.is_tuned() ? tuned_kernel : general,
         {task.chunks * task.shape.streams * ceil_div(task.shape.hidden, kThreads), kThreads}, task);
}

}  // namespace moesaic::cuda
