// One binary for every processor: vector code is a template, compiled for each instruction set.
#pragma once

namespace pagewarp::cpu {

/// A processor that has one also has those before it. The baseline is SSE2 or NEON.
enum class InstructionSet { baseline, avx2, avx512 };

InstructionSet best_instruction_set();
const char* instruction_set_name(InstructionSet set);

/// The vector registers of an instruction set.
template <int Lanes, int Registers>
struct Machine {
  static constexpr int kLanes = Lanes;  ///< Floats in a register.
  static constexpr int kRegisters = Registers;
};

using Baseline = Machine<4, 16>;
using Avx2 = Machine<8, 16>;
using Avx512 = Machine<16, 32>;

/// Calls `body(machine)`, compiled for that machine.
///
/// Flattening inlines all that the body calls, which is how it comes to be compiled for the target.
/// Unlike a file built with -mavx2, this leaves the linker no AVX copy of a shared inline function.
/// Only a further `run_on` is not inlined, so a long routine that has one is compiled just once.
template <class Body>
[[gnu::flatten, gnu::noinline]] void run_on(Baseline machine, const Body& body) {
  body(machine);
}

#ifdef __x86_64__
template <class Body>
[[gnu::flatten, gnu::noinline, gnu::target("avx2,fma")]] void run_on(Avx2 machine,
                                                                     const Body& body) {
  body(machine);
}

template <class Body>
[[gnu::flatten, gnu::noinline, gnu::target("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")]] void
run_on(Avx512 machine, const Body& body) {
  body(machine);
}
#endif

/// The same for the machine of `set`, which the processor must have.
template <class Body>
void run_with([[maybe_unused]] InstructionSet set, const Body& body) {
#ifdef __x86_64__
  if (set == InstructionSet::avx512) return run_on(Avx512{}, body);
  if (set == InstructionSet::avx2) return run_on(Avx2{}, body);
#endif
  run_on(Baseline{}, body);
}

}  // namespace pagewarp::cpu
