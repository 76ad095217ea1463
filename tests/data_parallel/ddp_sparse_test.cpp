#include <braid/optim/adamw.h>
#include <braid/optim/clip.h>
#include <braid/pipeline/pipeline.h>

#include "tests/data_parallel/ddp_fixture.h"

namespace braid::test {
namespace {

constexpr int64_t kTableRows = 5000;
constexpr int64_t kTableBytes = kTableRows * 8 * 4;

struct Tables : torch::nn::Module {
  Tables() { randomize(*this, 0); }

  at::Tensor forward(const at::Tensor& ids) { return head(table(ids).tanh().mean(1) + bag(ids)).square().mean(); }

  torch::nn::Embedding table =
      register_module("table", torch::nn::Embedding(torch::nn::EmbeddingOptions(kTableRows, 8).sparse(true)));
  torch::nn::EmbeddingBag bag =
      register_module("bag", torch::nn::EmbeddingBag(torch::nn::EmbeddingBagOptions(kTableRows, 8).sparse(true)));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(8, 3));
};

// Rank r has r + 1 samples. Row 7 is in all of them, and twice.
at::Tensor ids_of(int rank, int step) {
  const at::Tensor own = at::arange(rank + 1).unsqueeze(1) + (100 * (rank + 1)) + (1000 * step);
  return at::cat({own, at::full({rank + 1, 2}, 7, at::kLong)}, 1);
}

void expect_like_one_process(const torch::nn::Module& model, const torch::nn::Module& reference,
                             double tolerance = 1e-5) {
  for (const auto& item : reference.named_parameters()) {
    const at::Tensor& expected = item.value().grad();
    const at::Tensor actual = model.named_parameters()[item.key()].grad();
    ASSERT_EQ(actual.defined(), expected.defined()) << item.key();
    if (!expected.defined()) continue;
    ASSERT_EQ(actual.is_sparse(), expected.is_sparse()) << item.key();
    EXPECT_TRUE(close(actual.to_dense(), expected.to_dense(), tolerance)) << item.key();
    if (expected.is_sparse()) {
      EXPECT_TRUE(actual.coalesce().indices().equal(expected.coalesce().indices())) << item.key();
    }
  }
}

TEST(SparseGradients, OnlyTheTouchedRowsTravel) {
  for (const Backend backend : {Backend::Shm, Backend::Gloo}) {
    const auto train = [](const Group& world) {
      Tables model;
      Tables reference;
      DataParallel ddp(model, world);
      for (int step = 0; step < 3; ++step) {
        const CommCounter counter;
        ddp(ids_of(world.rank(), step)).backward();
        // The ranks touch 2, 3 and 4 rows of each table, and a row travels with its index.
        EXPECT_EQ(counter.bytes("world", Operation::AllGatherUneven), 2 * 9 * ((8 * 4) + 8));
        EXPECT_LT(counter.total().bytes, kTableBytes / 100);
        for (int rank = 0; rank < 3; ++rank) (reference.forward(ids_of(rank, step)) / 3).backward();
        expect_like_one_process(model, reference);
        for (Tables* one : {&model, &reference}) {
          torch::optim::SGD(one->parameters(), 0.1).step();
          one->zero_grad(/*set_to_none=*/step == 0);
        }
      }
    };
    on_ranks(3, train, backend);
  }
}

TEST(SparseGradients, AccumulateAndTakeWeightsAndSums) {
  on_ranks(2, [](const Group& world) {
    for (const Reduce reduce : {Reduce::Mean, Reduce::Sum}) {
      Tables model;
      Tables reference;
      DataParallel ddp(model, world, {.reduce = reduce});
      {
        const auto local = ddp.no_sync();
        const CommCounter counter;
        ddp(ids_of(world.rank(), 0)).backward();
        EXPECT_EQ(counter.total().count, 0);
      }
      ddp.set_weight(world.rank() + 1);
      ddp(ids_of(world.rank(), 1)).backward();
      for (int rank = 0; rank < 2; ++rank) {
        const double share = (rank + 1) / (reduce == Reduce::Mean ? 3.0 : 1.0);
        (share * (reference.forward(ids_of(rank, 0)) + reference.forward(ids_of(rank, 1)))).backward();
      }
      expect_like_one_process(model, reference);
    }
  });
}

TEST(SparseGradients, FollowRanksThatSkipATableOrUseItDensely) {
  on_ranks(2, [](const Group& world) {
    Tables model;
    Tables reference;
    const DataParallel ddp(model, world);
    // What each rank does with the table in each step: nothing, a lookup, a product, or both.
    for (const std::string_view uses : {"l-", "--", "-l", "lp", "ll", "bb", "pl", "l-"}) {
      SCOPED_TRACE(uses);
      const auto loss = [&](Tables& one, int rank) {
        at::Tensor x = random({2, 8}, rank);
        if (uses[rank] == 'l' || uses[rank] == 'b') x = x + one.table(ids_of(rank, 0)).sum({0, 1});
        const bool multiplies = uses[rank] == 'p' || uses[rank] == 'b';
        return loss_of(one.head(x)) + (multiplies ? loss_of(at::linear(x, one.table->weight)) : at::zeros({}));
      };
      loss(model, world.rank()).backward();
      for (int rank = 0; rank < 2; ++rank) (loss(reference, rank) / 2).backward();
      expect_like_one_process(model, reference);
      for (Tables* one : {&model, &reference}) one->zero_grad();
    }
  });
}

TEST(SparseGradients, AreNoticedInAFunctionalLookup) {
  on_ranks(2, [](const Group& world) {
    AnyForward model;
    const at::Tensor table = model.register_parameter("table", random({kTableRows, 8}, 0));
    const DataParallel ddp(model, world);
    for (int step = 0; step < 3; ++step) {
      const CommCounter counter;
      at::embedding(table, ids_of(world.rank(), 0), -1, false, /*sparse=*/true).sum().backward();
      EXPECT_EQ(counter.total().bytes < kTableBytes / 100, step > 0);
      ASSERT_TRUE(table.grad().is_sparse());
      EXPECT_EQ(table.grad().to_dense()[7][0].item<float>(), 3 * (step + 1));
    }
  });
}

TEST(SparseGradients, ReachARankThatHasJoined) {
  on_ranks(2, [](const Group& world) {
    Tables model;
    Tables reference;
    DataParallel ddp(model, world);
    const auto update = [&] { descend(ddp.parameters()); };
    const auto loop = [&] {
      for (int step = 0; step <= 2 * world.rank(); ++step) {
        ddp(ids_of(world.rank(), step)).backward();
        update();
      }
    };
    ddp.join(loop, update);
    for (int step = 0; step < 3; ++step) {
      const at::Tensor loss = reference.forward(ids_of(1, step));
      (step == 0 ? (loss + reference.forward(ids_of(0, 0))) / 2 : loss).backward();
      descend(parameters(reference));
    }
    expect_values(ddp.parameters(), parameters(reference));
  });
}

TEST(SparseGradients, PassAGradientHookByAndAreClippedAndApplied) {
  on_ranks(2, [](const Group& world) {
    Tables model;
    Tables reference;
    for (torch::nn::Module* one : {&model, &reference}) {
      one->named_parameters()["table.weight"].register_hook([](const at::Tensor& gradient) { return gradient * 2; });
    }
    const auto hook = [](const GradientBucket& bucket) {
      EXPECT_EQ(bucket.parameters.size(), 2);
      return all_reduce_hook(bucket);
    };
    DataParallel ddp(model, world, {.gradient_hook = hook});
    ddp(ids_of(world.rank(), 0)).backward();
    for (int rank = 0; rank < 2; ++rank) (reference.forward(ids_of(rank, 0)) / 2).backward();
    for (const at::Tensor& parameter : reference.parameters()) parameter.mutable_grad() = parameter.grad().to_dense();

    const double norm = torch::nn::utils::clip_grad_norm_(reference.parameters(), 0.01);
    EXPECT_NEAR(clip_gradient_norm(ddp.parameters(), 0.01, world), norm, 1e-5 * norm);
    EXPECT_TRUE(model.table->weight.grad().is_sparse());
    expect_gradients(ddp.parameters(), parameters(reference));
    AdamW(ddp.parameters(), {}).step();
    AdamW(parameters(reference), {}).step();
    expect_values(ddp.parameters(), parameters(reference));
  });
}

TEST(SparseGradients, AreReducedOnceInAPipelinesStep) {
  on_ranks(2, [](const Group& world) {
    const auto model = std::make_shared<Tables>();
    Tables reference;
    Pipeline pipeline({{Layer("", model)}}, "1F1B", 2, Group(),
                      [](const Tensors& outputs, const Tensors& /*targets*/) { return outputs[0]; });
    const DataParallel ddp(pipeline.layers(), world);
    const CommCounter counter;
    pipeline.step_microbatches({{.inputs = {ids_of(world.rank(), 0)}}, {.inputs = {ids_of(world.rank(), 1)}}},
                               {.loss = StepOptions::Loss::Sum});
    EXPECT_EQ(counter.count("world", Operation::AllGatherUneven), 2);
    for (int i = 0; i < 4; ++i) (reference.forward(ids_of(i % 2, i / 2)) / 2).backward();
    expect_like_one_process(*model, reference);
  });
}

}  // namespace
}  // namespace braid::test
