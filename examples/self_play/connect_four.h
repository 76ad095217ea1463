#pragma once

#include <torch/torch.h>

#include <array>

/// A game of Connect Four. The players take turns to drop a stone into a column, and four in a line win.
class ConnectFour {
 public:
  static constexpr int kRows = 6;
  static constexpr int kColumns = 7;
  static constexpr int kCells = kRows * kColumns;

  int moves() const { return moves_; }
  bool is_won() const { return won_; }  ///< By the player who moved last.
  bool is_over() const { return won_ || moves_ == kCells; }

  /// [2, rows, columns]: the stones of the player to move, and then the other player's. Row 0 is the bottom.
  torch::Tensor planes() const {
    return torch::stack(
               {torch::tensor(at::ArrayRef(stones_[moves_ % 2])), torch::tensor(at::ArrayRef(stones_[1 - moves_ % 2]))})
        .view({2, kRows, kColumns});
  }

  void play(int column) {
    auto& own = stones_[moves_++ % 2];
    const int row = heights_.at(column)++;
    own.at(row * kColumns + column) = 1;
    const auto run = [&](int up, int right) {
      int length = 0;
      for (int r = row + up, c = column + right;
           r >= 0 && r < kRows && c >= 0 && c < kColumns && own[r * kColumns + c] == 1; r += up, c += right)
        ++length;
      return length;
    };
    for (const auto& [up, right] : {std::pair(0, 1), {1, 0}, {1, 1}, {1, -1}})
      won_ |= 1 + run(up, right) + run(-up, -right) >= 4;
  }

 private:
  std::array<std::array<float, kCells>, 2> stones_{};
  std::array<int, kColumns> heights_{};
  int moves_ = 0;
  bool won_ = false;
};
