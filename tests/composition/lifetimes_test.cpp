// Builds, reuses, moves and destroys pipelines, wrappers and checkpoints in a random order, beside one process.

#include <braid/braid.h>

#include "tests/composition/fixture.h"
#include "tests/helpers/errors.h"
#include "tests/helpers/mlp.h"
#include "tests/helpers/parity.h"
#include "tests/helpers/ranks.h"
#include "tests/helpers/temp_folder.h"

#include <random>

namespace braid::test {
namespace {

/// One rank's part in a random program. Every rank draws the same numbers.
class RandomProgram {
 public:
  RandomProgram(uint64_t seed, const Group& world, std::filesystem::path folder)
      : random_(seed),
        world_(world),
        mesh_(world, {{"pp", 2}, {"dp", 2}, {"tp", world.size() / 4}}),
        folder_(std::move(folder)),
        layers_(tied_model(kDepth, /*deferred=*/seed % 2 == 1)) {
    if (mesh_["tp"].size() > 1) parallelize(layers_, mesh_["tp"], mlp_plan());
    if (below(2) == 0) recompute(layers_);
    build_pipeline();
    train();
  }

  void act() {
    using Action = void (RandomProgram::*)();
    static constexpr std::array<Action, 14> kActions = {&RandomProgram::build_pipeline,
                                                        &RandomProgram::move_pipeline,
                                                        &RandomProgram::destroy_pipeline,
                                                        &RandomProgram::move_wrapper,
                                                        &RandomProgram::destroy_wrapper,
                                                        &RandomProgram::train,
                                                        &RandomProgram::train,
                                                        &RandomProgram::train_alone,
                                                        &RandomProgram::evaluate,
                                                        &RandomProgram::save,
                                                        &RandomProgram::move_checkpoints,
                                                        &RandomProgram::destroy_checkpoints,
                                                        &RandomProgram::resume,
                                                        &RandomProgram::gather};
    const size_t action = below(kActions.size());
    SCOPED_TRACE(fmt::format("action {}", action));
    (this->*kActions[action])();
  }

 private:
  static constexpr int kDepth = 4;

  size_t below(size_t count) { return random_() % count; }

  void build_pipeline() {
    constexpr std::array kSchedules = {std::pair("1F1B", 2), std::pair("ZB-H1", 2), std::pair("Interleaved1F1B", 4),
                                       std::pair("ZBVZeroBubble", 4)};
    const auto [schedule, stages] = kSchedules[below(kSchedules.size())];
    std::vector<std::string> points;
    for (size_t i = 1; i < layers_.size(); ++i) points.push_back(layers_[i].name());
    while (std::ssize(points) >= stages) points.erase(points.begin() + below(points.size()));
    pipelines_.emplace_back(split(layers_, points), schedule, 2, mesh_["pp"], squared_error);
  }

  void move_pipeline() {
    Pipeline& pipeline = pipelines_[below(pipelines_.size())];
    Pipeline moved = std::move(pipeline);
    pipeline = std::move(moved);
  }

  void destroy_pipeline() {
    pipelines_.erase(pipelines_.begin() + below(pipelines_.size()));
    if (pipelines_.empty()) build_pipeline();
    wrapped_.reset();  // The indices have changed.
  }

  void move_wrapper() {
    if (wrapper_) wrapper_ = std::make_unique<DataParallel<>>(std::move(*wrapper_));
  }

  void destroy_wrapper() {
    wrapper_.reset();
    wrapped_.reset();
  }

  /// One or two steps under DDP, and an update.
  void train() {
    const size_t index = below(pipelines_.size());
    Pipeline& pipeline = pipelines_[index];
    if (wrapped_ != index) {
      wrapper_.reset();
      wrapper_ = std::make_unique<DataParallel<>>(pipeline.layers(), mesh_["dp"]);
      wrapped_ = index;
    }
    for (size_t steps = 1 + below(2); steps > 0; --steps) {
      const Batch batch = random_batch(random_());
      pipeline.step(part_of(batch, mesh_["dp"]));
      loss_of(reference_, batch).backward();
    }
    compare(pipeline, world_);
    descend(pipeline.parameters());
    descend(parameters(reference_));
    copy_to_reference(pipeline.parameters(), parameters(reference_), world_);  // So that rounding does not add up.
    broadcast_reference();
  }

  /// A step without DDP, in which each replica has the gradient of its own samples.
  void train_alone() {
    destroy_wrapper();
    Pipeline& pipeline = pipelines_[below(pipelines_.size())];
    const Batch batch = part_of(random_batch(random_()), mesh_["dp"]);
    pipeline.step(batch);
    loss_of(reference_, batch).backward();
    compare(pipeline, mesh_[{"pp", "tp"}]);
    zero_gradients(pipeline.parameters());
    zero_gradients(parameters(reference_));
  }

  void compare(const Pipeline& pipeline, const Group& group) const {
    expect_same_gradients(pipeline.parameters(), parameters(reference_), group);
    const double norm = gradient_norm(parameters(reference_), Group());
    EXPECT_NEAR(gradient_norm(pipeline.parameters(), group), norm, 1e-5 * norm);
  }

  void broadcast_reference() const { world_.broadcast(local_tensors(parameters(reference_)), 0).wait(); }

  void evaluate() {
    const Batch batch = random_batch(random_());
    EXPECT_TRUE(close(pipelines_[below(pipelines_.size())].evaluate(batch).loss, loss_of(reference_, batch)));
  }

  Checkpoints& checkpoints() {
    if (!checkpoints_) checkpoints_ = std::make_unique<Checkpoints>(folder_, world_, CheckpointOptions{.async = true});
    return *checkpoints_;
  }

  void save() {
    checkpoints().save(State().add(layers_), ++saves_);
    gather_model(reference_, saved_, Group());
  }

  void move_checkpoints() { checkpoints_ = std::make_unique<Checkpoints>(std::move(checkpoints())); }
  void destroy_checkpoints() { checkpoints_.reset(); }

  void resume() {
    if (saves_ == 0) return;
    EXPECT_EQ(checkpoints().resume(State().add(layers_)), saves_);
    gather_model(saved_, reference_, Group());
  }

  void gather() {
    const Layers plain = tied_model(kDepth);
    const std::optional<int> root = below(2) == 0 ? std::nullopt : std::optional<int>(below(world_.size()));
    gather_model(layers_, plain, world_, root);
    if (root.value_or(world_.rank()) == world_.rank()) expect_values(parameters(plain), parameters(reference_));
  }

  std::mt19937_64 random_;
  Group world_;
  Mesh mesh_;
  std::filesystem::path folder_;
  Layers layers_;
  Layers reference_ = tied_model(kDepth);
  Layers saved_ = tied_model(kDepth);
  std::vector<Pipeline> pipelines_;
  std::unique_ptr<DataParallel<>> wrapper_;
  std::optional<size_t> wrapped_;  // The pipeline whose layers `wrapper_` has.
  std::unique_ptr<Checkpoints> checkpoints_;
  int64_t saves_ = 0;
};

TEST(Lifetimes, AnyOrderOfBuildingMovingAndDestroyingGivesTheGradientsOfOneProcess) {
  constexpr int kActions = 30;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    const TempFolder folder;
    on_ranks(seed < 6 ? 4 : 8, [&](const Group& world) {
      SCOPED_TRACE(fmt::format("seed {}", seed));
      RandomProgram program(seed, world, folder.path() / "checkpoints");
      for (int i = 0; i < kActions; ++i) program.act();
    });
  }
}

TEST(Lifetimes, AnObjectThatWasMovedFromSaysSo) {
  const Layers layers = tied_model(1);
  auto pipeline = std::make_unique<Pipeline>(Stages{layers}, "1F1B", 1, Group(), squared_error);
  auto wrapper = std::make_unique<DataParallel<>>(layers, Group());
  const Pipeline new_pipeline = std::move(*pipeline);
  const DataParallel<> new_wrapper = std::move(*wrapper);
  auto checkpoints = std::make_unique<Checkpoints>("unused", Group());
  const Checkpoints new_checkpoints = std::move(*checkpoints);
  EXPECT_THAT([&] { checkpoints->wait(); }, throws("moved from"));
  EXPECT_THAT([&] { pipeline->step(random_batch(0)); }, throws("moved from"));
  EXPECT_THAT([&] { wrapper->forward(random_batch(0).inputs); }, throws("moved from"));
}

}  // namespace
}  // namespace braid::test
