// The whole forward pass of four 16-bit streams R, in one persistent kernel that reads them once. For a
// token:
//
//   mix        R[j] = post[j] * x + sum of comb[i, j] * R[i], with the coefficients of the call before
//   project    m = fn @ R, whose 24 values give this call's coefficients pre, post and comb (gates.h)
//   collapse   layer_input = sum of pre[i] * R[i], and then an RMSNorm if it has a weight
//
// A token can be collapsed only when its projection is complete, which takes the sums of all blocks of a
// split-K group. So a projected tile waits in shared memory while the blocks exchange their sums through L2
// (exchange.cuh), and each block collapses its slice kLag tiles later. A norm needs a second exchange, of the
// collapsed row's sum of squares, which takes kNormLag more tiles.
//
// Warps 0 to 7, the consumers, mix and project tile i (projector.cuh), collapse tile i - kLag, and normalise
// tile i - kLag - kNormLag, a token each. Warps 8 and 9, the producers, load alternate tiles by TMA. Warps 10
// and 11, the reducers, add up the slices of the tokens that are dealt to this block (reducer.cuh).
//
// Shared memory is one `Stages`: a ring of tiles with a full and an empty mbarrier for each, the collapsed
// tiles that wait for the norm, two buffers for the warps' sums, and the slice of norm_weight.
//
// Before any exchange, the blocks find out which groups are running (co_residency.cuh), and the tiles are
// dealt to those. If there is none, each block works alone (fallback.cuh).
#include "cuda/sm90/registers.cuh"
#include "cuda/sm90/tma.cuh"
#include "ops/mhc/cuda/co_residency.cuh"
#include "ops/mhc/cuda/fallback.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kProducers = 2;
constexpr int kThreads = (kTile + kProducers + kReducers) * kWarp;

// kLag stages wait for their collapse weights, which hides the latency of the exchange. The rest are being
// loaded, which hides that of memory.
template <class Element, bool kMixesStreams, int kStageCount, int kLagTiles, int kNormLagTiles>
struct Stages {
  using T = Element;
  static constexpr bool kMixes = kMixesStreams;
  static constexpr unsigned kTiles = kStageCount;
  static constexpr int kLag = kLagTiles;
  static constexpr int kNormLag = kNormLagTiles;  // collapsed tiles that wait for the norm's sums
  // A block writes to a slot of the exchange buffer again only when every reader is done with it.
  static_assert(ExchangeBuffer::kSlots > kLag && ExchangeBuffer::kSlots > kNormLag);

  Mbarrier full[kTiles];
  Mbarrier empty[kTiles];
  alignas(128) TokenBuffer<T, kMixes> tiles[kTiles][kTile];
  Vector<T> unnormed[kNormLag][kTile][kWarp];
  WarpSums sums[2];
  // Read from global memory, these would share a scoreboard with the polling loads and wait for them.
  Vector<float> norm_weights[kWarp];
  int resident_groups;
};

// A producer warp loads tile i. Four lanes serve each token, one for each stream.
template <class Stages>
__device__ __forceinline__ void fetch_tile(const MhcPreProblem& problem, const BlockSchedule& work,
                                           Stages& stages, unsigned i) {
  using T = typename Stages::T;
  const int column = work.slice * kSlice;
  const int bytes = min(problem.shape.hidden - column, kSlice) * 2;
  const int j = lane_id() % 4;
  const int64_t token = work.token(i, lane_id() / 4);
  const int tokens = static_cast<int>(min(problem.shape.tokens - work.token(i, 0), int64_t{kTile}));
  auto& slot = stages.tiles[i % Stages::kTiles][lane_id() / 4];
  Mbarrier& full = stages.full[i % Stages::kTiles];
  if (i >= Stages::kTiles) stages.empty[i % Stages::kTiles].wait(i / Stages::kTiles - 1);
  fence_proxy_async();
  if (lane_id() == 0)
    full.arrive_expect_tx(tokens * (Stages::kMixes ? 5 * bytes + sizeof(Coefficients) : 4 * bytes));
  if (token < problem.shape.tokens) {
    tma_load(slot.streams[j], streams_to_fetch<Stages::kMixes>(problem).template at<T>(token, j) + column,
             bytes, full);
    if constexpr (Stages::kMixes) {
      if (j == 0) tma_load(slot.x, problem.update.x.at<T>(token) + column, bytes, full);
      if (j == 1)
        tma_load(slot.coefficients.comb, problem.update.comb + token * 16, 16 * sizeof(float), full);
      if (j == 2) tma_load(slot.coefficients.post, problem.update.post + token * 4, 4 * sizeof(float), full);
    }
  }
  __syncwarp();
}

// What a consumer warp does with its token of each tile. A step works on three tiles, and once its waits
// are over it has no branch, so that the compiler fills the latencies of one with the work of the others.
template <class Stages, int kRowTiles, bool kNormed>
class Pipeline {
 public:
  using T = typename Stages::T;
  using TileProjector = Projector<T, Stages::kMixes, kRowTiles>;

  __device__ __forceinline__ Pipeline(const MhcPreProblem& problem, const BlockSchedule& work, Stages& stages,
                                      const TileProjector& projector)
      : problem_(problem),
        work_(work),
        stages_(stages),
        exchange_(problem, work.group),
        projector_(projector),
        live_tiles_(work.tiles - (work.token(work.tiles - 1, token_in_tile()) >= problem.shape.tokens)),
        step_(work.groups * kTile * problem.shape.hidden),
        own_record_(exchange_.record(token_in_tile(), work.slice) + lane_id()),
        // Four lanes poll each slot, so one load fetches the replies for all tiles in flight.
        reply_slot_(exchange_.record(token_in_tile(), 0) + exchange_.slot(lane_id() / 4) +
                    ExchangeBuffer::kReplyWord + lane_id() % 4),
        norm_record_(exchange_.record(token_in_tile(), min(lane_id(), problem.plan.slices - 1))) {
    const int64_t row = work.token(0, token_in_tile()) * problem.shape.hidden;
    mixed_ = static_cast<T*>(problem.update.new_residual) + 4 * row + projector.column();
    layer_input_ = static_cast<T*>(problem.layer_input) + row + projector.column();
  }

  __device__ __forceinline__ void run() {
    for (int i = 0; i < work_.tiles; ++i) step<true>(i);
    for (int i = work_.tiles; i < work_.tiles + kLag + (kNormed ? kNormLag : 0); ++i) step<false>(i);
  }

 private:
  static constexpr int kLag = Stages::kLag;
  static constexpr int kNormLag = Stages::kNormLag;
  static_assert(ExchangeBuffer::kSlots * 4 == kWarp);

  __device__ __forceinline__ int token_in_tile() const { return projector_.warp(); }
  __device__ __forceinline__ bool is_live(int i) const { return static_cast<unsigned>(i) < live_tiles_; }
  static __device__ __forceinline__ unsigned stage_of(int i) { return (i + Stages::kTiles) % Stages::kTiles; }
  __device__ __forceinline__ Vector<T>& unnormed(int i) const {
    return stages_
        .unnormed[static_cast<unsigned>(i + kLag * kNormLag) % kNormLag][token_in_tile()][lane_id()];
  }
  __device__ __forceinline__ const uint64_t* norm_slot(int i) const {
    return norm_record_ + (exchange_.slot(i) + ExchangeBuffer::norm_word(i));
  }

  template <bool kProjects>
  __device__ __forceinline__ void step(int i) {
    const int collapsing = i - kLag;
    const int normalizing = collapsing - kNormLag;
    if (kProjects) prepare(i);
    // As soon as a flagged word is used, the next step's load is issued, which hides its latency.
    const float squares = kNormed ? wait_for_squares(normalizing) : 0;
    if (kNormed) squares_ = FlaggedWord::load(norm_slot(normalizing + 1));
    const float weight = wait_for_reply(collapsing);
    if (kProjects) replies_ = FlaggedWord::load(reply_slot_);

    const Vector<T> collapsed = collapse(collapsing, weight);
    if (kNormed) {
      const float inverse = problem_.gates.norm.factor(reduce_lanes(squares, Sum{}), problem_.shape.hidden);
      // Tile `normalizing` is read from the buffer of `unnormed` that tile `collapsing` takes over below.
      write(normalizing, normalized(unnormed(collapsing), inverse, stages_.norm_weights[lane_id()]));
      send(collapsing, lane_id() == ExchangeBuffer::norm_word(collapsing),
           slice_squares(collapsed, projector_.has_columns()));
    } else {
      write(collapsing, collapsed);
    }
    if (kProjects) projector_.multiply(stages_.tiles[stage_of(i)], stages_.sums[i & 1]);
    if (kNormed) unnormed(collapsing) = collapsed;
    if (!kProjects) return;
    named_barrier_sync(1, kProjectorThreads);
    send(i, lane_id() <= kSquaresLane, projector_.add_warps(stages_.sums[i & 1]));
    // Every lane arrives for itself, since racecheck does not follow a named barrier on to an mbarrier.
    if (collapsing >= 0) stages_.empty[stage_of(collapsing)].arrive();
  }

  __device__ __forceinline__ void prepare(int i) const {
    stages_.full[stage_of(i)].wait(i / Stages::kTiles);
    if constexpr (Stages::kMixes) {
      projector_.mix(stages_.tiles[stage_of(i)][token_in_tile()], mixed_ + int64_t{i} * (4 * step_),
                     is_live(i));
      named_barrier_sync(1, kProjectorThreads);
    }
  }

  // The four lanes that poll the tile's slot get its collapse weights.
  __device__ __forceinline__ float wait_for_reply(unsigned i) {
    const bool watches = is_live(i) & (lane_id() / 4 == i % ExchangeBuffer::kSlots);
    while (__any_sync(kAllLanes, watches & !replies_.is_for(i))) replies_ = FlaggedWord::load(reply_slot_);
    return replies_.value();
  }
  // Lane s gets the sum of squares of slice s.
  __device__ __forceinline__ float wait_for_squares(int i) {
    while (__any_sync(kAllLanes, is_live(i) & !squares_.is_for(i)))
      squares_ = FlaggedWord::load(norm_slot(i));
    return lane_id() < problem_.plan.slices ? squares_.value() : 0;
  }

  __device__ __forceinline__ Vector<T> collapse(int i, float weight) const {
    Vector<T> streams[4];
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // While the pipeline fills, i is negative and the result is dropped. Tile 0 has landed, so it is safe
      // to read.
      streams[j] = stages_.tiles[stage_of(max(i, 0))][token_in_tile()].streams[j][lane_id()];
      weights[j] = __shfl_sync(kAllLanes, weight, (i * 4 + j) & (kWarp - 1));
    }
    return StreamOps<T, 4>::collapse(problem_.shape, streams, weights);
  }

  __device__ __forceinline__ void send(int i, bool has_word, float value) const {
    FlaggedWord::store_if(is_live(i) & has_word, own_record_ + exchange_.slot(i), i, value);
  }
  __device__ __forceinline__ void write(int i, const Vector<T>& values) const {
    store_if(is_live(i) & projector_.has_columns(), layer_input_ + int64_t{i} * step_, values.words);
  }

  const MhcPreProblem& problem_;
  const BlockSchedule& work_;
  Stages& stages_;
  const ExchangeBuffer exchange_;
  const TileProjector& projector_;
  const unsigned live_tiles_;  // the group's last tile may have no token for this warp
  const int step_;             // from tile to tile, in the layer input
  uint64_t* const own_record_;
  const uint64_t* const reply_slot_;
  const uint64_t* const norm_record_;
  T* mixed_;
  T* layer_input_;
  FlaggedWord replies_;
  FlaggedWord squares_;
};

template <class Stages>
__device__ __forceinline__ void initialize(const MhcPreProblem& problem, const BlockSchedule& work,
                                           Stages& stages) {
  for (int i = 0; i < Stages::kTiles && threadIdx.x == 0; ++i) {
    stages.full[i].initialize(1);
    stages.empty[i].initialize(kProjectorThreads);
  }
  // Columns past the end of the row are never loaded, but they are multiplied, so they must be zero.
  const int column = work.slice * kSlice + lane_id() * 8;
  if (column >= problem.shape.hidden) {
    for (int i = threadIdx.x / kWarp; i < Stages::kTiles * kTile * 4; i += kThreads / kWarp)
      stages.tiles[i / 4 / kTile][i / 4 % kTile].streams[i % 4][lane_id()] = {};
  }
  pdl_trigger_and_wait();
  auto* exchange = reinterpret_cast<uint4*>(problem.exchange + blockIdx.x * MhcForwardPlan::kExchangeWords);
  for (int i = threadIdx.x; i < MhcForwardPlan::kExchangeWords / 2; i += kThreads) exchange[i] = {};
  const MhcNorm& norm = problem.gates.norm;
  if (norm && threadIdx.x < kWarp && column < problem.shape.hidden) {
    const auto weights =
        ParameterVector::load<StreamOps<typename Stages::T, 4>>(problem.shape, norm.weight, column);
    stages.norm_weights[lane_id()] = weights.widened(norm.weight.dtype);
  }
}

// The consumers take registers from the other warpgroup, to hold their addresses beside the weights.
constexpr int kConsumerRegisters = 200;
constexpr int kHelperRegisters = 104;
static_assert(kConsumerRegisters * kProjectorThreads + kHelperRegisters * (kThreads - kProjectorThreads) ==
              65536 / kThreads / 8 * 8 * kThreads);

// No word may be sent before the whole group has cleared its exchange buffer. All warps start their loads and
// then meet here, where one thread passes on the result of the co-residency check.
template <class Stages>
__device__ __forceinline__ int join_roles(const Stages& stages) {
  __syncwarp();
  named_barrier_sync(2, kThreads);
  return __shfl_sync(kAllLanes, stages.resident_groups, 0);  // which keeps it in a uniform register
}

template <class Stages, int kRowTiles>
__device__ __forceinline__ void run_consumer(const MhcPreProblem& problem, const BlockSchedule& planned,
                                             Stages& stages) {
  grow_registers<kConsumerRegisters>();
  using T = typename Stages::T;
  Projector<T, Stages::kMixes, kRowTiles> projector(problem, planned.slice, 0);
  projector.load_weights();
  const int groups = join_roles(stages);
  if (groups == 0)
    return FallbackBlock<T, Stages::kMixes, kRowTiles>(problem, stages.tiles[1], stages.sums[0]).run(planned);
  if (planned.group >= groups) return;
  const BlockSchedule work = planned.among(groups);
  if (problem.gates.norm) return Pipeline<Stages, kRowTiles, true>(problem, work, stages, projector).run();
  Pipeline<Stages, kRowTiles, false>(problem, work, stages, projector).run();
}

// The helper warps: the producers, and then the reducers.
template <class Stages>
__device__ __forceinline__ void run_helper(const MhcPreProblem& problem, const BlockSchedule& planned,
                                           Stages& stages, int helper) {
  shrink_registers<kHelperRegisters>();
  // A group's first tile is the same however many groups there are. Given a literal 0, ptxas 13.0 puts its
  // barrier's address in a uniform register, and racecheck misses the arrival.
  if (helper == 0) fetch_tile(problem, planned, stages, threadIdx.x / kWarp - kTile);
  if (threadIdx.x == kThreads - 1)
    stages.resident_groups =
        CoResidencyCheck(problem.arrivals, planned.groups, problem.plan.slices, planned.tiles)
            .count_resident_groups(planned.group);
  const int groups = join_roles(stages);
  if (planned.group >= groups) return stages.full[0].wait(0);  // a block must outlive its copies
  const BlockSchedule work = planned.among(groups);
  if (helper >= kProducers) return ReducerWarp(problem, work, helper - kProducers).run();
  for (int i = helper == 0 ? kProducers : helper; i < work.tiles; i += kProducers)
    fetch_tile(problem, work, stages, i);
}

template <class Stages, int kRowTiles>
__global__ void __launch_bounds__(kThreads, 1)
    single_pass_kernel(const __grid_constant__ MhcPreProblem problem) {
  extern __shared__ uint4 shared[];
  Stages& stages = *reinterpret_cast<Stages*>(shared);
  const BlockSchedule work(problem, blockIdx.x, gridDim.x);
  initialize(problem, work, stages);
  __syncthreads();
  const int helper = warp_id() - kTile;
  helper < 0 ? run_consumer<Stages, kRowTiles>(problem, work, stages)
             : run_helper(problem, work, stages, helper);
}

// A memset would leave a longer gap in the stream.
__global__ void clear_arrivals_kernel(uint32_t* arrivals) {
  pdl_trigger_and_wait();
  arrivals[threadIdx.x] = 0;
}

template <class Stages, int kRowTiles>
void launch_stages(const Context& context, const MhcPreProblem& problem) {
  static_assert(sizeof(Stages) <= 227 << 10, "more than Hopper's shared memory");
  const MhcForwardPlan& plan = problem.plan;
  launch(context, clear_arrivals_kernel, {1, static_cast<int>(plan.counters())}, problem.arrivals);
  launch(context, single_pass_kernel<Stages, kRowTiles>,
         {plan.groups * plan.slices, kThreads, sizeof(Stages)}, problem);
}

}  // namespace

void launch_single_pass(const Context& context, const MhcPreProblem& problem) {
  with_16_bit_type(problem.shape, [&](auto type) {
    using T = decltype(type);
    if (problem.mixes) return launch_stages<Stages<T, true, 9, 5, 4>, 3>(context, problem);
    using PreStages = Stages<T, false, 11, 6, 5>;
    problem.gates.is_head() ? launch_stages<PreStages, 1>(context, problem)
                            : launch_stages<PreStages, 3>(context, problem);
  });
}

}  // namespace moesaic::gpu
