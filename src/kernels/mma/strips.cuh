// The strip kernel: a product with at most 8 tokens for each weight. Warps load the weights straight into registers,
// 16 rows to a strip, and the block prepares its own tokens while the first ones arrive. So a dense layer is one
// launch, and a mixture-of-experts layer two. A block lives for a few microseconds, and a lone warp runs some 400
// instructions in one, so all that can be worked out before the dependency wait is.
#pragma once

#include "kernels/elements.cuh"
#include "kernels/mma/staged_tokens.cuh"
#include "kernels/mma/strip_formats.cuh"
#include "kernels/mma/strip_routing.cuh"

namespace matmill::kernels {

template <StripShape kShape>
class Strips {
 public:
  using Params = StripParams;
  static constexpr int kThreads = kShape.most_warps() * kWarpSize;
  static constexpr int kMinBlocks = kShape.warps_per_sm / kShape.most_warps();

  static MATMILL_DEVICE void run(const Params& params) {
    MATMILL_SHARED RowTable table;
    Strips block(params, table);
    if (!params.reads_early) wait_for_previous_kernel();
    if (!block.find_rows()) return;
    block.multiply();
    block.finish();
  }

 private:
  static constexpr Operands kOperands = kShape.operands;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kDepth = kShape.depth;
  static constexpr bool kByExpert = kShape.role == StripRole::by_expert;
  static constexpr bool kByToken = kShape.role == StripRole::by_token;
  static constexpr bool kSplit = kStrips == 1 && !kByToken && !kOperands.packed();
  static constexpr bool kScalesRows = bits_of(kOperands.x) == 8 && !kOperands.scales_token_blocks();
  using Strip = decltype(strip_for<kOperands, kSplit>());
  using Tokens = StagedTokens<kShape>;
  using Sums = float[kStrips][4];

  const Params& p_;
  RowTable& table_;
  int team_;
  int part_;
  int owner_;  ///< the block's set of tokens, pair or token
  int place_;  ///< along n
  int expert_ = 0;
  int rows_;  ///< that the block stages
  Strip strips_[kStrips];

  MATMILL_DEVICE Strips(const Params& params, RowTable& table)
      : p_(params),
        table_(table),
        team_(params.by_parts.quotient(warp_index())),
        part_(warp_index() - team_ * params.parts),
        owner_(kByExpert ? block_row() : static_cast<int>(block_index())),
        place_(kByExpert ? static_cast<int>(block_index()) : block_row()),
        rows_(kByToken ? params.teams : lesser(params.capacity, params.tokens.rows - owner_ * params.capacity)) {
    MATMILL_UNROLL
    for (int i = 0; i < kStrips; ++i)
      strips_[i].locate(p_.weights, first_weight_row(2 * i), first_weight_row(2 * i + 1));
    if constexpr (kScalesRows) {
      if (thread_index() < kMostStripWarps) table_.amax[thread_index()] = 0;
      if (!kByExpert) sync_block();
    }
    if constexpr (kShape.role == StripRole::dense) prefetch_weights();
  }

  [[nodiscard]] MATMILL_DEVICE bool gated() const {
    return !kByToken && (kStrips > 1 || kSplit) && p_.epilogue.activator.gated();
  }
  [[nodiscard]] MATMILL_DEVICE int tokens() const { return kByToken ? 1 : rows_; }
  [[nodiscard]] MATMILL_DEVICE int threads() const { return p_.teams * p_.parts * kWarpSize; }
  [[nodiscard]] MATMILL_DEVICE int tile_width() const { return gated() ? kShape.tile_rows() / 2 : kShape.tile_rows(); }
  [[nodiscard]] MATMILL_DEVICE int first_row() const { return owner_ * (kByToken ? p_.teams : p_.capacity); }

  [[nodiscard]] MATMILL_DEVICE int first_column(int team) const {
    return (kByToken ? place_ : place_ * p_.teams + team) * tile_width();
  }

  /// Of each half strip. One past the end is a copy of the last, whose sums are never stored.
  [[nodiscard]] MATMILL_DEVICE int first_weight_row(int half) const {
    constexpr int kUnit = kSplit ? 8 : kStripRows;
    const int width = p_.epilogue.out_columns;
    const bool is_up = gated() && half >= kStrips;
    const int offset = 8 * (half - (is_up ? kStrips : 0));
    return lesser(first_column(team_) + (offset & -kUnit), (width - 1) & -kUnit) + (kSplit ? 0 : half % 2 * 8) +
           (is_up ? width : 0);
  }

  MATMILL_DEVICE void prefetch_weights() const {
    MATMILL_ROLLED
    for (int step = part_; step < lesser(p_.prefetch_steps * p_.parts, p_.weights.steps); step += p_.parts) {
      MATMILL_UNROLL
      for (const Strip& strip : strips_) strip.prefetch(p_, step);
    }
  }

  /// False for a whole block that has nothing to multiply.
  MATMILL_DEVICE bool find_rows() {
    const StripRouting& routing = p_.routing;
    if constexpr (kByToken) expert_ = local_expert(routing, PairId(routing, first_row() + team_).value());
    if constexpr (kByExpert) {
      const Company company = find_company(routing, owner_, p_.capacity, table_.members);
      expert_ = company.expert;
      rows_ = company.size;
      if (routing.slot_of_pair != nullptr && place_ + thread_index() == 0)
        routing.slot_of_pair[owner_] = expert_ < 0 ? -1 : owner_;
      if (expert_ < 0 || rows_ == 0) {
        if (p_.reads_early) wait_for_previous_kernel();
        if (expert_ < 0) clear_own_row();
        return false;
      }
    }
    if constexpr (kByToken || kByExpert) {
      MATMILL_UNROLL
      for (Strip& strip : strips_) strip.move_to_expert(p_.weights, expert_);
    }
    return true;
  }

  /// The next kernel reads every row.
  MATMILL_DEVICE void clear_own_row() const {
    const int end = lesser(first_column(p_.teams), p_.epilogue.out_columns);
    MATMILL_ROLLED
    for (int column = first_column(0) + thread_index(); column < end; column += threads())
      store_plain(p_.epilogue.out, element_offset(p_.epilogue.out, 0, owner_, column), 0);
  }

  /// What turns a warp's sums into its share of the result. It is read before the main loop, which hides that.
  struct Ending {
    float scales[kStrips][2];
    float biases[kStrips][2];
    float gain;
  };

  [[nodiscard]] MATMILL_DEVICE Ending read_ending() const {
    const Epilogue& epilogue = p_.epilogue;
    Ending ending = {};
    if (kByToken && expert_ < 0) return ending;
    const auto for_each_row = [&](auto read) {
      MATMILL_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i)
        read(i / 2, i % 2, lesser(first_weight_row(i) + lane_index() / 4, epilogue.columns - 1));
    };
    if constexpr (kOperands.scales_result()) {
      const float* const scales =
          static_cast<const float*>(epilogue.column_scale.data) + expert_ * epilogue.column_scale.batch_stride;
      for_each_row([&](int strip, int half, int row) {
        ending.scales[strip][half] = scales[row * epilogue.column_scale.row_stride];
      });
    }
    if (epilogue.bias.data != nullptr && part_ == 0) {
      for_each_row([&](int strip, int half, int row) {
        ending.biases[strip][half] = load_plain(epilogue.bias, element_offset(epilogue.bias, expert_, 0, row));
      });
    }
    if constexpr (kByToken)
      ending.gain = load_plain(p_.routing.weights, element_offset(p_.routing.weights, 0, owner_, team_));
    return ending;
  }

  [[nodiscard]] MATMILL_DEVICE int staged_row(int token) const { return kByToken ? team_ : lesser(token, rows_ - 1); }

  [[nodiscard]] MATMILL_DEVICE float* partial_sums(int warp, int token) const {
    return reinterpret_cast<float*>(shared_memory() + p_.layout.partial_sums) +
           (warp * tokens() + token) * kShape.partial_floats();
  }

  MATMILL_DEVICE void multiply() const {
    const int first_step = kByToken && expert_ < 0 ? p_.weights.steps : part_;  // a skipped choice has none
    typename Strip::Step in_flight[kDepth][kStrips];
    const auto fill_pipeline = [&] {
      MATMILL_UNROLL
      for (int i = 0; i < kDepth * kStrips; ++i)
        strips_[i % kStrips].load(in_flight[i / kStrips][i % kStrips], p_, first_step + i / kStrips * p_.parts);
    };
    const bool reads_early = kByToken || p_.reads_early;
    if (reads_early) {
      fill_pipeline();
      wait_for_previous_kernel();
    }
    release_next_kernel();
    if constexpr (kByExpert) sync_block();
    // Loads return in order, so the tokens are asked for before the weights.
    const Tokens staged(p_, table_, first_row(), rows_);
    const Ending ending = read_ending();
    if (!reads_early) fill_pipeline();
    staged.fill();
    sync_block();

    const int lane = lane_index();
    const uint8_t* const own_tokens = staged.of_lane(staged_row(lane / 4));
    const float* const group_scales[2] = {staged.group_scales(staged_row(lane % 4 * 2)),
                                          staged.group_scales(staged_row(lane % 4 * 2 + 1))};
    Sums sums = {};
    if constexpr (!kOperands.scales_result() && !kScalesRows) {
      MATMILL_UNROLL
      for (int i = 0; i < 4 * kStrips; ++i) sums[i / 4][i % 4] = ending.biases[i / 4][i / 2 % 2];
    }
    MATMILL_ROLLED
    for (int first = first_step; first < p_.weights.steps; first += kDepth * p_.parts) {
      MATMILL_UNROLL
      for (int level = 0; level < kDepth; ++level) {
        const int step = first + level * p_.parts;
        if (level > 0 && step >= p_.weights.steps) break;
        TokenStep<kOperands> tokens(own_tokens + step * kShape.token_step_bytes());
        if constexpr (kOperands.scales_token_blocks()) {
          tokens.scales[0] = group_scales[0][step];
          tokens.scales[1] = group_scales[1][step];
        }
        MATMILL_UNROLL
        for (int i = 0; i < kStrips; ++i) {
          Strip::multiply(sums[i], in_flight[level][i], tokens);
          strips_[i].load(in_flight[level][i], p_, step + kDepth * p_.parts);
        }
      }
    }
    share(sums, ending);
  }

  MATMILL_DEVICE void share(const Sums& sums, const Ending& ending) const {
    if (p_.layout.partial_sums == 0) sync_block();
    MATMILL_UNROLL
    for (int which = 0; which < (kByToken ? 1 : 2); ++which) {
      const int token = lane_index() % 4 * 2 + which;
      if (token >= tokens()) continue;
      const float factor =
          kScalesRows ? exact_mul(table_.scales[staged_row(token)], p_.epilogue.factor) : p_.epilogue.factor;
      float* const to = partial_sums(warp_index(), token) + lane_index() / 4;
      MATMILL_UNROLL
      for (int i = 0; i < 2 * kStrips; ++i) {
        float sum = sums[i / 2][i % 2 * 2 + which];
        if constexpr (kOperands.scales_result())
          sum = exact_fma(exact_mul(sum, ending.scales[i / 2][i % 2]), factor, ending.biases[i / 2][i % 2]);
        if constexpr (kOperands.w4a8()) sum = exact_fma(sum, factor, ending.biases[i / 2][i % 2]);
        to[8 * i] = kByToken ? exact_mul(sum, ending.gain) : sum;
      }
    }
    sync_block();
  }

  /// Adds the warps' shares in a fixed order.
  MATMILL_DEVICE void finish() const {
    constexpr int kAtOnce = 4;
    const Epilogue& epilogue = p_.epilogue;
    const int width = tile_width();
    const int terms = kByToken ? p_.teams * p_.parts : p_.parts;
    const int count = kByToken ? width : p_.teams * rows_ * width;
    MATMILL_ROLLED
    for (int i = thread_index(); i < count; i += threads()) {
      const int line = (gated() ? 2 * i : i) / kShape.tile_rows();
      const int token = kByToken ? 0 : p_.by_teams.quotient(line);
      const int team = line - token * p_.teams;
      const int column = first_column(team) + (i & (width - 1));
      if (column >= epilogue.out_columns) continue;
      const float* const first = partial_sums(team * p_.parts, token) + (i & (width - 1));
      float sum = 0;
      float up = 0;
      MATMILL_ROLLED
      for (int term = 0; term < terms; term += kAtOnce) {
        MATMILL_UNROLL
        for (int j = term; j < term + kAtOnce; ++j) {
          const float* const share = first + j * tokens() * kShape.partial_floats();
          sum = exact_add(sum, j < terms ? share[0] : 0);
          if constexpr (!kByToken) up = exact_add(up, j < terms && gated() ? share[width] : 0);
        }
      }
      if constexpr (!kByToken) sum = epilogue.activator(sum, up);
      const int row = kByExpert ? table_.members[token] : kByToken ? owner_ : first_row() + token;
      const int64_t offset = element_offset(epilogue.out, 0, row, column);
      if (kShape.role == StripRole::dense && epilogue.accumulate)
        sum = exact_add(sum, load_plain(epilogue.out, offset));
      store_plain(epilogue.out, offset, sum);
    }
  }

  static MATMILL_DEVICE float load_plain(const View& view, int64_t offset) {
    if (view.type == DType::f32) return load_float(view.data, DType::f32, offset);
    const uint16_t code = static_cast<const uint16_t*>(view.data)[offset];
    return view.type == DType::bf16 ? decode_bf16(code) : decode_f16(code);
  }

  static MATMILL_DEVICE void store_plain(const View& view, int64_t offset, float value) {
    if (view.type == DType::f32) return store_float(view.data, DType::f32, offset, value);
    static_cast<uint16_t*>(view.data)[offset] = view.type == DType::bf16 ? encode_bf16(value) : encode_f16(value);
  }
};

}  // namespace matmill::kernels
