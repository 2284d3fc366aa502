// Glue is the little work after a product that no epilogue can do, as one output needs a whole row
// of the product: a norm of each head, or of a layer's result. All of it that can run at one time
// becomes one kernel, where the framework would launch one for each shape.
#include "Fusion/CostModel.h"
#include "Fusion/Outliner.h"
#include "Fusion/Passes.h"
#include "Fusion/SmallInputs.h"
#include "Fusion/Trial.h"

namespace fly::graph {
namespace {

constexpr double kRepeatedTerms = 256;

class GlueFinder {
public:
  explicit GlueFinder(Dataflow &dataflow)
      : dataflow(dataflow), costs(dataflow), states(dataflow.size()),
        kernels(dataflow.function->getParentOp()) {}

  std::vector<Group> run() {
    std::map<int64_t, SmallVector<Node *>> byStage;
    for (Node *node : dataflow.all())
      if (place(node))
        byStage[of(node).stage].push_back(node);
    std::vector<Group> found;
    for (ArrayRef<Node *> glue : llvm::make_second_range(byStage))
      if (Group kernel = kernelOf(glue); isWorthTaking(kernel))
        found.push_back(std::move(kernel));
    return found;
  }

private:
  struct State {
    /// It grows wherever data leaves a launch and its glue, so no path comes back to its stage.
    int64_t stage = 0;
    /// The most elements that glue may make of the result; 0 if none can follow.
    double room = 0;
    bool isGlue = false;
  };

  State &of(const Node *node) { return states[node->position]; }

  double roomAfter(LaunchOp launch) {
    auto products = kernels.lookup<KernelOp>(launch.getCallee()).getOps<ProductOp>();
    double room = 0;
    for (Value result : launch.getResults())
      room = std::max(room, costs.elementsOf(result));
    if (products.empty())
      return 0;
    // The kernel has size symbols of its own.
    SmallVector<AffineExpr> symbols = llvm::map_to_vector(launch.getSymbols(), [&](int64_t each) {
      return getAffineSymbolExpr(each, launch.getContext());
    });
    AffineExpr batch = (*products.begin()).getBatch().replaceSymbols(symbols);
    return dataflow.exampleOf(batch) <= CostModel::kFewRows ? room : 0;
  }

  double elementsOf(Value tensor) const {
    return static_cast<double>(dataflow.exampleOf(productOf(shapeOf(tensor), tensor.getContext())));
  }

  bool reducesMoreThan(Node *node, double terms) const {
    return llvm::any_of(node->spelled.getOps<ReduceOp>(), [&](ReduceOp reduce) {
      return elementsOf(reduce.getSource()) > elementsOf(reduce) * terms;
    });
  }

  bool canBeGlue(Node *node, double room) {
    if (!node->spelled || node->product || node->inBackward)
      return false;
    return !reducesMoreThan(node, CostModel::kShortRow) &&
           (node->isPointwiseOrMove() || node->has<ReduceOp, PutOp, BitcastOp, GatherOp>()) &&
           elementsOf(node->stored()) <= room;
  }

  /// Whether the node is glue.
  bool place(Node *node) {
    State &state = of(node);
    for (Node *input : node->inputs)
      state.stage = std::max(state.stage, of(input).stage);
    double room = 0;
    bool leavesGlue = false;
    for (Node *input : node->inputs) {
      if (of(input).stage == state.stage) {
        room = std::max(room, of(input).room);
        leavesGlue |= of(input).isGlue || of(input).room > 0;
      }
    }
    if (auto launch = dyn_cast<LaunchOp>(node->op)) {
      state = {state.stage + 1, roomAfter(launch)};
    } else if (room > 0 && canBeGlue(node, room) &&
               llvm::none_of(node->tensors, [&](Value each) { return isWritten(each); })) {
      state = {state.stage, room, true};
    } else if (leavesGlue && !isSplitUp(node)) {
      ++state.stage;
    }
    return state.isGlue;
  }

  /// Whether it is a tensor that is written in place, which no glue follows.
  bool isWritten(Value tensor) {
    if (auto launch = tensor.getDefiningOp<LaunchOp>())
      return kernels.lookup<KernelOp>(launch.getCallee())
          .getYielded()[cast<OpResult>(tensor).getResultNumber()]
          .getDefiningOp<PutOp>();
    return dataflow.producerOf(tensor)->has<PutOp>();
  }

  Group kernelOf(ArrayRef<Node *> glue) {
    DenseSet<Node *> members(glue.begin(), glue.end()), readOutside;
    llvm::MapVector<ArrayRef<AffineExpr>, SmallVector<Node *>> byShape;
    // A view is left to the framework, and what it views is stored.
    for (Node *node : llvm::reverse(glue))
      if (llvm::any_of(node->users, [&](Node *user) {
            return members.contains(user) ? user->isView() && readOutside.contains(user)
                                          : !isSplitUp(user);
          }))
        readOutside.insert(node);
    for (Node *node : glue)
      if (readOutside.contains(node) && !node->isView())
        byShape[shapeOf(node->stored())].push_back(node);

    Group kernel;
    for (auto &[shape, roots] : byShape) {
      kernel.roots.append(roots);
      kernel.sections.push_back({roots.size(), shape});
    }
    for (Node *node : llvm::reverse(glue))
      if (kernel.inputs.contains(node->result()) || llvm::is_contained(kernel.roots, node))
        kernel.inlineNode(node, dataflow);
    inlineSmallInputs(dataflow, kernel);
    return kernel;
  }

  /// The framework does a chain of pointwise ops as well, and joins it to what follows.
  bool isWorthTaking(const Group &kernel) {
    auto any = [&](auto holds) { return llvm::any_of(kernel.nodes, holds); };
    // The alternative to a write that finds a small block's scale many times is three launches.
    bool mayRepeat = any([](Node *node) { return node->has<PutOp>(); }) &&
                     !any([&](Node *node) { return reducesMoreThan(node, kRepeatedTerms); });
    return any([](Node *node) { return node->has<ReduceOp, PutOp>(); }) && !any([&](Node *node) {
             return !inOnePass(node, kernel.roots.front()) ||
                    llvm::any_of(node->users, [](Node *user) { return user->inBackward; });
           }) &&
           CostModel::fitsOneLaunch(kernel) &&
           (mayRepeat || repeatsNoWork(dataflow.function, kernel));
  }

  Dataflow &dataflow;
  CostModel costs;
  std::vector<State> states;
  SymbolTable kernels;
};

} // namespace

LogicalResult fuseGlue(FuncOp function) {
  if (!function.getOps<LaunchOp>().empty()) {
    Dataflow dataflow(function);
    outlineKernels(function, GlueFinder(dataflow).run());
  }
  for (NodeOp node : llvm::to_vector(function.getOps<NodeOp>()))
    if (!node.getOps<PutOp>().empty() || (!node.getOpened() && !function.getTakesAll() &&
                                          llvm::range_size(node.getOps<ReduceOp>()) > 1))
      refuse(node, "it is fused only beside a packed product of a small batch");
  return success();
}

} // namespace fly::graph
