#include "Target/NVPTX/WideNegations.h"

#include "Support/Error.h"

#include "llvm/CodeGen/MachineFunctionPass.h"
#include "llvm/CodeGen/MachineInstrBuilder.h"
#include "llvm/CodeGen/MachineRegisterInfo.h"
#include "llvm/CodeGen/TargetInstrInfo.h"

namespace fly {
namespace {

/// The back end's own opcodes are in no installed header.
unsigned opcodeNamed(const llvm::MCInstrInfo &instructions, StringRef name) {
  for (unsigned opcode = 0; opcode < instructions.getNumOpcodes(); ++opcode)
    if (instructions.getName(opcode) == name)
      return opcode;
  fail("LLVM's NVPTX back end has no instruction {0}", name);
}

class WideNegations : public llvm::MachineFunctionPass {
public:
  explicit WideNegations(const llvm::MCInstrInfo &instructions)
      : MachineFunctionPass(identity), extend(opcodeNamed(instructions, "CVT_s32_s16")),
        truncate(opcodeNamed(instructions, "CVT_u16_u32")) {
    for (std::string name : {"NEG_S", "ABS_S"})
      wideForms[opcodeNamed(instructions, name + "16")] = opcodeNamed(instructions, name + "32");
  }

  bool runOnMachineFunction(llvm::MachineFunction &function) override {
    bool changed = false;
    for (llvm::MachineBasicBlock &block : function) {
      for (llvm::MachineInstr &each : llvm::make_early_inc_range(block)) {
        if (wideForms.contains(each.getOpcode())) {
          widen(each);
          changed = true;
        }
      }
    }
    return changed;
  }

private:
  void widen(llvm::MachineInstr &narrow) const {
    constexpr int64_t kNoRounding = 0;
    llvm::MachineFunction &function = *narrow.getMF();
    const llvm::TargetInstrInfo &instructions = *function.getSubtarget().getInstrInfo();
    auto build = [&](unsigned opcode, llvm::Register result) {
      return llvm::BuildMI(*narrow.getParent(), narrow, narrow.getDebugLoc(),
                           instructions.get(opcode), result);
    };
    const llvm::TargetRegisterClass *words = instructions.getRegClass(instructions.get(extend), 0);
    llvm::Register operand = function.getRegInfo().createVirtualRegister(words),
                   result = function.getRegInfo().createVirtualRegister(words);
    build(extend, operand).add(narrow.getOperand(1)).addImm(kNoRounding);
    build(wideForms.at(narrow.getOpcode()), result).addReg(operand);
    build(truncate, narrow.getOperand(0).getReg()).addReg(result).addImm(kNoRounding);
    narrow.eraseFromParent();
  }

  /// LLVM knows a pass by this address.
  static inline char identity = 0;
  unsigned extend, truncate;
  std::map<unsigned, unsigned> wideForms;
};

} // namespace

std::unique_ptr<llvm::Pass> createWideNegationsPass(const llvm::TargetMachine &targetMachine) {
  return std::make_unique<WideNegations>(*targetMachine.getMCInstrInfo());
}

} // namespace fly
