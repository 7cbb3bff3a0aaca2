target_sources(pagewarp_core PRIVATE
  cpu/backward.cpp
  cpu/grouped_rows.cpp
  cpu/moe.cpp
  cpu/packed_product.cpp
  cpu/product_sum.cpp
  grouped_mm_packed.cpp
  moe.cpp
  moe_backward.cpp
  problem/arguments.cpp
  problem/backward_arguments.cpp
  problem/layouts.cpp
  problem/product_arguments.cpp)
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE
    sm90/backward.cpp
    sm90/moe.cpp
    sm90/packed_product.cpp)
  pagewarp_compile_together(experts
    sm90/combine.cu
    sm90/dispatched.cu
    sm90/pack.cu
    sm90/reductions.cu
    sm90/routing.cu
    sm90/streaming/kernel.cu
    sm90/tiled/four_bits.cu
    sm90/tiled/fp8_block.cu
    sm90/tiled/gradients.cu
    sm90/tiled/plain.cu)
endif()

set_property(
  SOURCE cpu/backward.cpp cpu/grouped_rows.cpp cpu/moe.cpp cpu/packed_product.cpp cpu/product_sum.cpp
  TARGET_DIRECTORY pagewarp_core PROPERTY COMPILE_OPTIONS ${vector_flags})
