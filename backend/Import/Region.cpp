#include "Import/Region.h"

#include "Support/Json.h"

#include "llvm/ADT/StringExtras.h"

namespace fly {
namespace {

using Kind = RegionOperand::Kind;

ShapeFormula parseSizes(const json::Value &sizes) {
  return llvm::map_to_vector<4>(asArray(sizes), formulaOfJson);
}

RegionOperand parseOperand(const json::Value &source, const RegionGraph &region) {
  RegionOperand operand = {Kind::Node, 0};
  if (const json::Array *pair = source.getAsArray(); pair && pair->size() == 2) {
    operand.kind = llvm::StringSwitch<Kind>(asString(pair->front()))
                       .Case("int", Kind::Integer)
                       .Case("uint", Kind::Unsigned)
                       .Case("float", Kind::Real)
                       .Case("bool", Kind::Boolean)
                       .Default(Kind::Runtime);
    operand.value = asInteger(pair->back());
  } else {
    operand.value = asInteger(source);
  }
  auto position = static_cast<uint64_t>(operand.value);
  if ((operand.kind == Kind::Node && position >= region.nodes.size()) ||
      (operand.kind == Kind::Runtime && std::cmp_greater_equal(position, region.integerCount)))
    fail("operand {0} is not defined", source);
  return operand;
}

RegionNode parseNode(const json::Value &source, const RegionGraph &region) {
  RegionNode node;
  node.op = asString(field(source, "op"));
  node.dtype = &DType::named(asString(field(source, "dtype")));
  node.shape = parseSizes(field(source, "shape"));
  if (const json::Value *operands = optionalField(source, "args"))
    for (const json::Value &operand : asArray(*operands))
      node.operands.push_back(parseOperand(operand, region));
  if (const json::Value *options = optionalField(source, "options"))
    node.options = asIntegers(*options);
  if (const json::Value *sizes = optionalField(source, "sizes"))
    node.sizes = parseSizes(*sizes);
  if (const json::Value *data = optionalField(source, "data"))
    node.data = llvm::fromHex(asString(*data));
  return node;
}

} // namespace

const RegionNode *RegionGraph::product() const {
  auto found = std::ranges::find(nodes, "product", &RegionNode::op);
  return found == nodes.end() ? nullptr : &*found;
}

RegionGraph RegionGraph::parse(StringRef text) {
  json::Value source = parseJson(text);
  RegionGraph region;
  region.onGpu = asString(field(source, "device")) != "cpu";
  region.deviceIndex = asInteger(field(source, "device_index"));
  region.defaultFloat = &DType::named(asString(field(source, "default_float")));
  region.symbolCount = asInteger(field(source, "symbols"));
  region.integerCount = asInteger(field(source, "integers"));
  for (const json::Value &entry : asArray(field(source, "nodes")))
    region.nodes.push_back(parseNode(entry, region));
  for (const json::Value &input : asArray(field(source, "inputs")))
    region.inputs.push_back(parseOperand(input, region).value);
  for (const json::Value &output : asArray(field(source, "outputs")))
    region.outputs.push_back(
        {parseOperand(field(output, "node"), region).value, asIntegers(field(output, "order"))});
  if (region.outputs.empty())
    fail("a region needs an output");
  return region;
}

} // namespace fly
