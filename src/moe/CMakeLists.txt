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
    sm90/combine.cu
    sm90/four_bits.cu
    sm90/fp8_block.cu
    sm90/moe.cpp
    sm90/pack.cu
    sm90/plain.cu
    sm90/routing.cu)
endif()

set_property(
  SOURCE cpu/backward.cpp cpu/grouped_rows.cpp cpu/moe.cpp cpu/packed_product.cpp cpu/product_sum.cpp
  TARGET_DIRECTORY pagewarp_core PROPERTY COMPILE_OPTIONS ${vector_flags})
