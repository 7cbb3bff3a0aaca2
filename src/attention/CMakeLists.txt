# The longest to compile come first, or one would be left to finish alone.
if(PAGEWARP_CUDA AND PAGEWARP_FLOAT16)
  target_sources(pagewarp_core PRIVATE
    sm90/general/float16.cu
    sm90/general/flex_float16.cu
    sm90/decode/float16.cu
    sm90/backward/float16.cu)
endif()
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE
    sm90/general/bfloat16.cu
    sm90/general/float8.cu
    sm90/general/flex_bfloat16.cu
    sm90/decode/bfloat16.cu
    sm90/decode/float8.cu
    sm90/backward/bfloat16.cu
    sm90/backward.cpp
    sm90/forward.cpp
    sm90/sparse.cpp)
  pagewarp_compile_together(small_forward
    sm90/common/split_merge.cu
    sm90/planner/prefix_finder.cu
    sm90/planner/queue_planner.cu
    sm90/planner/start_hints.cu
    sm90/short/forward.cu
    sm90/single/kernel.cu)
  pagewarp_compile_together(small_backward
    sm90/backward/finish.cu
    sm90/backward/prepare.cu
    sm90/backward/visits.cu
    sm90/short/backward.cu)
  pagewarp_compile_together(sparse
    sm90/sparse/gqa/kernel.cu
    sm90/sparse/merge.cu
    sm90/sparse/mla/kernel.cu
    sm90/sparse/mla/list_union.cu)
endif()
target_sources(pagewarp_core PRIVATE
  attention.cpp
  attention_backward.cpp
  cpu/backward.cpp
  cpu/flex_row.cpp
  cpu/forward.cpp
  cpu/plan.cpp
  cpu/row_state.cpp
  cpu/sparse.cpp
  find_prefixes.cpp
  plan.cpp
  problem/arguments.cpp
  problem/backward_arguments.cpp
  problem/common_arguments.cpp
  problem/descale.cpp
  problem/flex_arguments.cpp
  problem/sparse_arguments.cpp
  schedule/cascade.cpp
  schedule/list_schedule.cpp
  schedule/schedule.cpp
  sm90/choice.cpp # Needs no CUDA, so that every build tests it.
  sparse_attention.cpp
  validate.cpp)

set_property(SOURCE cpu/backward.cpp cpu/forward.cpp cpu/sparse.cpp TARGET_DIRECTORY pagewarp_core
  PROPERTY COMPILE_OPTIONS ${vector_flags})
