#include "Fusion/Selection.h"

#include "Fusion/CostModel.h"

namespace fly::graph {
namespace {

bool canTake(const Node *node) {
  return node->spelled && !node->product && !node->has<PutOp, AttentionOp>();
}

/// A set of nodes.
class Marks {
public:
  explicit Marks(size_t size) : marks(size) {}

  bool operator()(const Node *node) const { return marks[node->position]; }
  bool any(ArrayRef<Node *> nodes) const { return llvm::any_of(nodes, std::cref(*this)); }
  void set(const Node *node, bool value = true) { marks[node->position] = value; }

  std::vector<bool> marks;
};

/// Float ops follow decoded data until they need something that the framework computes from it.
/// That keeps a residual stream out.
Marks takePackedOpsAndFollowers(Dataflow &dataflow) {
  Marks taken(dataflow.size()), decoded(dataflow.size()), fromInputs(dataflow.size());
  // How often the data has come back from the framework on its way to a node.
  std::vector<int> roundTrips(dataflow.size());
  for (Node *node : dataflow.all()) {
    auto opaque = dyn_cast<OpaqueOp>(node->op);
    fromInputs.set(node, (opaque && opaque.getInput()) ||
                             llvm::any_of(node->operands, [&](const Node *each) {
                               return fromInputs(each) && isTensor(each->result());
                             }));
    int trips = 0;
    for (const Node *operand : node->operands)
      trips = std::max(trips, roundTrips[operand->position]);
    if (canTake(node)) {
      SmallVector<Value, 2> packed = node->tensors;
      packed.push_back(node->result());
      llvm::erase_if(packed, isPlainFloat);
      auto follows = [&](Node *each) {
        return decoded(each) && roundTrips[each->position] == trips;
      };
      auto isData = [&](Value each) {
        return fromInputs(dataflow.producerOf(each)) && !dtypeOf(each).isBool();
      };
      decoded.set(node, llvm::any_of(node->operands, follows) || llvm::any_of(packed, isData));
      taken.set(node, !packed.empty() || decoded(node) || node->needsKernel());
    }
    bool leaves = !taken(node) && !node->isOpened() && taken.any(node->operands);
    // A tensor that is written in place is still an input.
    roundTrips[node->position] = node->has<PutOp>() ? 0 : trips + int(leaves);
  }
  return taken;
}

/// Adds the float ops that feed taken ones, if nothing of the framework's needs their results.
void takeFeedingOps(Dataflow &dataflow, Marks &taken) {
  std::vector<SmallVector<Node *, 2>> readers(dataflow.size());
  Marks enclosed(dataflow.size()), feeding(dataflow.size());
  for (Node *node : llvm::reverse(dataflow.all())) {
    ArrayRef<Node *> own = readers[node->position];
    if (canTake(node) && !own.empty()) {
      enclosed.set(node, taken(node) || llvm::all_of(own, [&](const Node *each) {
                           return enclosed(each) || isa<YieldOp>(each->op);
                         }));
      bool isFree = node->isView() || node->operands.empty();
      if (!taken(node) && (isFree || enclosed(node)) && taken.any(own)) {
        taken.set(node);
        feeding.set(node, !isFree);
      }
    }
    if (!own.empty() || node->isImpure())
      for (const Node *operand : node->operands)
        readers[operand->position].push_back(node);
  }
  // A quantiser's scale goes on to be an output as well.
  for (const Node *node : dataflow.all())
    if (enclosed(node) && !taken(node) && feeding.any(node->operands)) {
      taken.set(node);
      feeding.set(node);
    }
}

} // namespace

std::vector<bool> selectNodes(Dataflow &dataflow, bool takesAll) {
  Marks taken = takePackedOpsAndFollowers(dataflow);
  takeFeedingOps(dataflow, taken);
  if (takesAll)
    for (const Node *node : dataflow.all())
      taken.set(node, canTake(node));
  return std::move(taken.marks);
}

} // namespace fly::graph
