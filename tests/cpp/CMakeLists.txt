# The GPU's tests use it too, and are not optimised, which its reference product needs to be.
add_library(pagewarp_group_list STATIC support/group_list.cpp)
pagewarp_target_defaults(pagewarp_group_list)
target_include_directories(pagewarp_group_list PRIVATE ${PROJECT_SOURCE_DIR}/src INTERFACE .)
target_link_libraries(pagewarp_group_list PRIVATE pagewarp::device OpenMP::OpenMP_CXX)

# Likewise shared with the GPU's tests.
add_library(pagewarp_moe_step STATIC support/moe_step.cpp)
pagewarp_target_defaults(pagewarp_moe_step)
target_include_directories(pagewarp_moe_step PRIVATE ${PROJECT_SOURCE_DIR}/src INTERFACE .)
target_link_libraries(pagewarp_moe_step PRIVATE pagewarp::device OpenMP::OpenMP_CXX)

add_executable(pagewarp_host_tests
  abi/c_abi_test.cpp
  attention/cpu/backward_test.cpp
  attention/cpu/forward_test.cpp
  attention/models_test.cpp
  attention/problem/backward_refusal_test.cpp
  attention/problem/indexing_test.cpp
  attention/problem/refusal_test.cpp
  attention/schedule/backward_queue_test.cpp
  attention/schedule/cascade_test.cpp
  attention/schedule/list_schedule_test.cpp
  attention/schedule/packs_test.cpp
  attention/schedule/planner_test.cpp
  attention/schedule/schedule_test.cpp
  attention/schedule/start_hints_test.cpp
  attention/sm90/choice_test.cpp
  attention/sparse_test.cpp
  attention/validate_test.cpp
  gemm/grouped_list_test.cpp
  gemm/grouped_mm_test.cpp
  gemm/sm90/choice_test.cpp
  gemm/sm90/tiling_test.cpp
  indexer/select_keys_test.cpp
  moe/backward_test.cpp
  moe/moe_test.cpp
  rowwise/append_test.cpp
  runtime/cpu/numerics_test.cpp
  support/backward_call.cpp
  support/batch.cpp
  support/host_tensor.cpp
  support/scenario.cpp
  support/simulation.cpp)
target_link_libraries(pagewarp_host_tests PRIVATE pagewarp_core pagewarp_group_list
                                                  pagewarp_moe_step)
set_property(SOURCE runtime/cpu/numerics_test.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi)

# Has a copy_to_host of its own in place of the GPU back end, so it cannot link the library.
add_executable(pagewarp_mirror_tests
  attention/mirror_test.cpp
  gemm/mirror_test.cpp
  rowwise/mirror_test.cpp
  ${PROJECT_SOURCE_DIR}/src/rowwise/validate.cpp
  ${PROJECT_SOURCE_DIR}/src/attention/validate.cpp
  ${PROJECT_SOURCE_DIR}/src/gemm/validate.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/argument.cpp
  ${PROJECT_SOURCE_DIR}/src/runtime/ragged_arguments.cpp
  ${PROJECT_SOURCE_DIR}/src/attention/schedule/schedule.cpp)
target_include_directories(pagewarp_mirror_tests PRIVATE ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(pagewarp_mirror_tests PRIVATE pagewarp::device)

foreach(tests pagewarp_host_tests pagewarp_mirror_tests)
  pagewarp_target_defaults(${tests})
  # Optimising GoogleTest's macros further takes longer than the tests run.
  target_compile_options(${tests} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
  target_link_libraries(${tests} PRIVATE GTest::gtest_main)
  add_test(NAME ${tests} COMMAND ${tests} --gtest_brief=1)
endforeach()

add_subdirectory(package)
