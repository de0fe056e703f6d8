// The whole forward pass in one kernel that reads the residual once.
//
// A projected tile stays in shared memory while the team finds its collapse weights: each block sends its
// sums to the token's owner, which replies to all. Some tiles later, every block collapses its slice. A norm
// takes one more exchange, of the sums of squares. Beside its 8 projecting warps a block has 2 that fetch and
// 2 owners.
//
// Check that a change leaves no register spilled: one reload in the owners' loop costs 12%.
#include "cuda/bulk.cuh"
#include "mhc/cuda/roll_call.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kFetchers = 2;
constexpr int kThreads = (kTile + kFetchers + kOwners) * kWarp;

// Of a ring of tiles, kLag wait for their replies and the others are being fetched. More of the first hides
// the latency of the exchange, and more of the second that of memory.
template <bool kMixesStreams, int kRingTiles, int kLagTiles, int kNormLagTiles>
struct Ring {
  static constexpr bool kMixes = kMixesStreams;
  static constexpr unsigned kTiles = kRingTiles;
  static constexpr int kLag = kLagTiles;
  static constexpr int kNormLag = kNormLagTiles;  // collapsed tiles that wait for the norm's sums
  // A block writes to a mailbox again only when every reader is done with it.
  static_assert(Mail::kBoxes > kLag && Mail::kBoxes > kNormLag);

  PhaseBarrier fetched[kTiles];
  PhaseBarrier freed[kTiles];
  alignas(128) TokenSlot<kMixes> tiles[kTiles][kTile];
  Piece unnormed[kNormLag][kTile][kWarp];
  WarpSums sums[2];
  // As loads from memory, they would be waited for together with the letters.
  Vector<float> norm_weights[kWarp];
};

#if __CUDA_ARCH__ >= 900
// Four lanes to a token.
template <class Ring>
__device__ __forceinline__ void fetch_tile(const MhcPreTask& task, const Share& share, Ring& ring,
                                           unsigned i) {
  const int column = share.slice * kSlice;
  const int bytes = min(task.shape.hidden - column, kSlice) * 2;
  const int j = lane_id() % 4;
  const int64_t token = share.token(i, lane_id() / 4);
  const int tokens = static_cast<int>(min(task.shape.tokens - share.token(i, 0), int64_t{kTile}));
  auto& slot = ring.tiles[i % Ring::kTiles][lane_id() / 4];
  PhaseBarrier& fetched = ring.fetched[i % Ring::kTiles];
  if (i >= Ring::kTiles) ring.freed[i % Ring::kTiles].await(i / Ring::kTiles - 1);
  fence_bulk_copies();
  if (lane_id() == 0)
    fetched.arrive_expecting(tokens * (Ring::kMixes ? 5 * bytes + sizeof(Coefficients) : 4 * bytes));
  if (token < task.shape.tokens) {
    copy_bulk(slot.streams[j], streams_to_fetch<Ring::kMixes>(task).template at<BFloat16>(token, j) + column,
              bytes, fetched);
    if constexpr (Ring::kMixes) {
      if (j == 0) copy_bulk(slot.x, task.update.x.at<BFloat16>(token) + column, bytes, fetched);
      if (j == 1)
        copy_bulk(slot.coefficients.comb, task.update.comb + token * 16, 16 * sizeof(float), fetched);
      if (j == 2) copy_bulk(slot.coefficients.post, task.update.post + token * 4, 4 * sizeof(float), fetched);
    }
  }
  __syncwarp();
}

// What a projecting warp does with its token of each tile. A step works on three tiles, and once its waits
// are over it has no branch, so that the compiler fills the latencies of one with the work of the others.
template <class Ring, int kGroups, bool kNormed>
class Pipeline {
 public:
  using Product = Projector<Ring::kMixes, kGroups>;

  __device__ __forceinline__ Pipeline(const MhcPreTask& task, const Share& share, Ring& ring,
                                      const Product& projector)
      : task_(task),
        share_(share),
        ring_(ring),
        mail_(task, share.team),
        projector_(projector),
        live_tiles_(share.tiles - (share.token(share.tiles - 1, place()) >= task.shape.tokens)),
        step_(share.teams * kTile * task.shape.hidden),
        own_record_(mail_.record(place(), share.slice) + lane_id()),
        // Four lanes watch each mailbox, so that the last tiles do not each wait for a load of their own.
        reply_box_(mail_.record(place(), 0) + mail_.box(lane_id() / 4) + Mail::kReplyWord + lane_id() % 4),
        norm_record_(mail_.record(place(), min(lane_id(), task.slices - 1))) {
    const int64_t row = share.token(0, place()) * task.shape.hidden;
    mixed_ = static_cast<BFloat16*>(task.update.new_residual) + 4 * row + projector.column();
    layer_input_ = static_cast<BFloat16*>(task.layer_input) + row + projector.column();
  }

  __device__ __forceinline__ void run() {
    for (int i = 0; i < share_.tiles; ++i) step<true>(i);
    for (int i = share_.tiles; i < share_.tiles + kLag + (kNormed ? kNormLag : 0); ++i) step<false>(i);
  }

 private:
  static constexpr int kLag = Ring::kLag;
  static constexpr int kNormLag = Ring::kNormLag;
  static_assert(Mail::kBoxes * 4 == kWarp);

  __device__ __forceinline__ int place() const { return projector_.warp(); }
  __device__ __forceinline__ bool is_live(int i) const { return static_cast<unsigned>(i) < live_tiles_; }
  static __device__ __forceinline__ unsigned position(int i) { return (i + Ring::kTiles) % Ring::kTiles; }
  __device__ __forceinline__ Piece& unnormed(int i) const {
    return ring_.unnormed[static_cast<unsigned>(i + kLag * kNormLag) % kNormLag][place()][lane_id()];
  }
  __device__ __forceinline__ const uint64_t* norm_box(int i) const {
    return norm_record_ + (mail_.box(i) + Mail::norm_word(i));
  }

  template <bool kProjects>
  __device__ __forceinline__ void step(int i) {
    const int collapsing = i - kLag;
    const int normalizing = collapsing - kNormLag;
    if (kProjects) prepare(i);
    // As soon as a letter is read, the next step's is asked for.
    const float squares = kNormed ? await_squares(normalizing) : 0;
    if (kNormed) squares_ = Letter::peek(norm_box(normalizing + 1));
    const float weight = await_reply(collapsing);
    if (kProjects) replies_ = Letter::peek(reply_box_);

    const Piece collapsed = collapse(collapsing, weight);
    if (kNormed) {
      const float inverse = task_.gates.inverse_norm(reduce_lanes(squares, Sum{}), task_.shape.hidden);
      // The two tiles share a place in `unnormed`.
      write(normalizing, normalized(unnormed(collapsing), inverse, ring_.norm_weights[lane_id()]));
      send(collapsing, lane_id() == Mail::norm_word(collapsing),
           slice_squares(collapsed, projector_.has_columns()));
    } else {
      write(collapsing, collapsed);
    }
    if (kProjects) projector_.multiply(ring_.tiles[position(i)], ring_.sums[i & 1]);
    if (kNormed) unnormed(collapsing) = collapsed;
    if (!kProjects) return;
    barrier_wait(1, kProjectorThreads);
    send(i, lane_id() <= kSquaresLane, projector_.add_warps(ring_.sums[i & 1]));
    if (collapsing >= 0 && lane_id() == 0) ring_.freed[position(collapsing)].arrive();
  }

  __device__ __forceinline__ void prepare(int i) const {
    ring_.fetched[position(i)].await(i / Ring::kTiles);
    if constexpr (Ring::kMixes) {
      projector_.mix(ring_.tiles[position(i)][place()], mixed_ + int64_t{i} * (4 * step_), is_live(i));
      barrier_wait(1, kProjectorThreads);
    }
  }

  // The four lanes that watch the tile's mailbox get its weights.
  __device__ __forceinline__ float await_reply(unsigned i) {
    const bool watches = is_live(i) & (lane_id() / 4 == i % Mail::kBoxes);
    while (__any_sync(kAllLanes, watches & !replies_.is_for(i))) replies_ = Letter::peek(reply_box_);
    return replies_.value();
  }
  // Each lane gets its slice's.
  __device__ __forceinline__ float await_squares(int i) {
    while (__any_sync(kAllLanes, is_live(i) & !squares_.is_for(i))) squares_ = Letter::peek(norm_box(i));
    return lane_id() < task_.slices ? squares_.value() : 0;
  }

  __device__ __forceinline__ Piece collapse(int i, float weight) const {
    Piece streams[4];
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      // Before the first tile any that has come will do.
      streams[j] = ring_.tiles[position(max(i, 0))][place()].streams[j][lane_id()];
      weights[j] = __shfl_sync(kAllLanes, weight, (i * 4 + j) & (kWarp - 1));
    }
    return TunedBuild::collapse(task_.shape, streams, weights);
  }

  __device__ __forceinline__ void send(int i, bool has_word, float value) const {
    Letter::send_if(is_live(i) & has_word, own_record_ + mail_.box(i), i, value);
  }
  __device__ __forceinline__ void write(int i, const Piece& values) const {
    store_if(is_live(i) & projector_.has_columns(), layer_input_ + int64_t{i} * step_, values.words);
  }

  const MhcPreTask& task_;
  const Share& share_;
  Ring& ring_;
  const Mail mail_;
  const Product& projector_;
  const unsigned live_tiles_;  // the team's last tile may have no token for this warp
  const int step_;             // from tile to tile, in the layer input
  uint64_t* const own_record_;
  const uint64_t* const reply_box_;
  const uint64_t* const norm_record_;
  BFloat16* mixed_;
  BFloat16* layer_input_;
  Letter replies_;
  Letter squares_;
};

template <class Ring>
__device__ __forceinline__ void initialize(const MhcPreTask& task, const Share& share, Ring& ring) {
  for (int i = 0; i < Ring::kTiles && threadIdx.x == 0; ++i) {
    ring.fetched[i].initialize(1);
    ring.freed[i].initialize(kTile);
  }
  // Columns past the end of the row are never fetched, but they are multiplied.
  const int column = share.slice * kSlice + lane_id() * 8;
  if (column >= task.shape.hidden) {
    for (int i = threadIdx.x / kWarp; i < Ring::kTiles * kTile * 4; i += kThreads / kWarp)
      ring.tiles[i / 4 / kTile][i / 4 % kTile].streams[i % 4][lane_id()] = {};
  }
  await_inputs();
  auto* mail = reinterpret_cast<uint4*>(task.mail + blockIdx.x * MhcPreTask::kMailWords);
  for (int i = threadIdx.x; i < MhcPreTask::kMailWords / 2; i += kThreads) mail[i] = {};
  if (task.gates.norm_weight != nullptr && threadIdx.x < kWarp && column < task.shape.hidden)
    ring.norm_weights[lane_id()] = Vector<float>::load(task.gates.norm_weight + column);
}

// The other warps' spare registers let the projecting ones keep their addresses beside the weights.
template <bool kProjects>
__device__ __forceinline__ void share_out_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kAtLaunch = 65536 / kThreads / 8 * 8, kMore = 200, kFewer = 104;
  static_assert(kMore * kProjectorThreads + kFewer * (kThreads - kProjectorThreads) == kAtLaunch * kThreads);
  if constexpr (kProjects) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kMore));
  if constexpr (!kProjects) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFewer));
#endif
}

// No letter may be sent before all the team's mailboxes are empty. Both roles start their loads before they
// meet here, where one thread tells the others how the roll call went.
__device__ __forceinline__ bool meet(bool team_is_whole) { return barrier_any(2, kThreads, team_is_whole); }

template <class Ring, int kGroups>
__device__ __forceinline__ void run_projector(const MhcPreTask& task, const Share& share, Ring& ring) {
  share_out_registers<true>();
  Projector<Ring::kMixes, kGroups> projector(task, share.slice, 0);
  projector.load_weights();
  if (!meet(false))
    return LoneBlock<Ring::kMixes, kGroups>(task, ring.tiles[kFetchers], ring.sums[0]).run(share);
  if (task.gates.norm_weight != nullptr)
    return Pipeline<Ring, kGroups, true>(task, share, ring, projector).run();
  Pipeline<Ring, kGroups, false>(task, share, ring, projector).run();
}

// The fetchers come first, then the owners.
template <class Ring>
__device__ __forceinline__ void run_helper(const MhcPreTask& task, const Share& share, Ring& ring,
                                           int helper) {
  share_out_registers<false>();
  const bool fetches = helper < min(kFetchers, share.tiles);
  if (fetches) fetch_tile(task, share, ring, helper);
  if (!meet(threadIdx.x == kThreads - 1 && RollCall(task, share.team).team_is_whole())) {
    if (fetches) ring.fetched[helper].await(0);  // a block must outlive its copies
    return;
  }
  if (helper >= kFetchers) return Owner(task, share, helper - kFetchers).run();
  for (int i = helper + kFetchers; i < share.tiles; i += kFetchers) fetch_tile(task, share, ring, i);
}
#endif

template <class Ring, int kGroups>
__global__ void __launch_bounds__(kThreads, 1) single_pass_kernel(const __grid_constant__ MhcPreTask task) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ uint4 shared[];
  Ring& ring = *reinterpret_cast<Ring*>(shared);
  const Share share(task, blockIdx.x, gridDim.x);
  initialize(task, share, ring);
  __syncthreads();
  const int helper = warp_id() - kTile;
  helper < 0 ? run_projector<Ring, kGroups>(task, share, ring) : run_helper(task, share, ring, helper);
#endif
}

// A memset would leave a longer gap in the stream.
__global__ void clear_rolls_kernel(uint32_t* rolls) {
  await_inputs();
  rolls[threadIdx.x] = 0;
}

template <class Ring, int kGroups>
bool try_launch(const Context& context, const MhcPreTask& task) {
  static_assert(sizeof(Ring) <= 227 << 10, "Hopper would never run this");
  const DeviceInfo& device = device_info(context);
  const int64_t teams =
      smaller<int64_t>(smaller(device.multiprocessors, MhcPreTask::kMostBlocks) / task.slices,
                       ceil_div(task.shape.tokens, kTile));
  if (!device.hopper_code || teams == 0 || task.slices > kWarp || sizeof(Ring) > device.shared_bytes)
    return false;
  launch(context, clear_rolls_kernel, {1, static_cast<int>(teams)}, task.rolls);
  launch(context, single_pass_kernel<Ring, kGroups>, {teams * task.slices, kThreads, sizeof(Ring)}, task);
  return true;
}

}  // namespace

bool launch_single_pass(const Context& context, const MhcPreTask& task) {
  if (task.mixes) return try_launch<Ring<true, 9, 5, 4>, 3>(context, task);
  using Unmixed = Ring<false, 11, 6, 5>;
  return task.gates.is_head() ? try_launch<Unmixed, 1>(context, task) : try_launch<Unmixed, 3>(context, task);
}

}  // namespace moesaic::cuda
