# The GPU's tests use it too, and are not optimised, which its reference product needs to be.
add_library(pagewarp_group_list STATIC support/group_list.cpp)
pagewarp_target_defaults(pagewarp_group_list)
target_include_directories(pagewarp_group_list PRIVATE ${PROJECT_SOURCE_DIR}/src INTERFACE .)
target_link_libraries(pagewarp_group_list PRIVATE pagewarp::device OpenMP::OpenMP_CXX)

add_executable(pagewarp_host_tests
  append_test.cpp
  backward_refusal_test.cpp
  backward_tickets_test.cpp
  c_abi_test.cpp
  contents_test.cpp
  cpu_attention_test.cpp
  cpu_backward_test.cpp
  cpu_numerics_test.cpp
  grouped_list_test.cpp
  grouped_mm_test.cpp
  grouped_tiling_test.cpp
  indexing_test.cpp
  models_test.cpp
  planner_test.cpp
  refusal_test.cpp
  schedule_test.cpp
  start_hints_test.cpp
  support/backward_call.cpp
  support/batch.cpp
  support/host_tensor.cpp
  support/scenario.cpp
  support/simulation.cpp)
target_link_libraries(pagewarp_host_tests PRIVATE pagewarp_core pagewarp_group_list)
set_property(SOURCE cpu_numerics_test.cpp PROPERTY COMPILE_OPTIONS -Wno-psabi)

# Has a copy_to_host of its own in place of the GPU back end, so it cannot link the library.
add_executable(pagewarp_mirror_tests
  append_mirror_test.cpp
  grouped_mirror_test.cpp
  mirror_test.cpp
  ${PROJECT_SOURCE_DIR}/src/api/append_contents.cpp
  ${PROJECT_SOURCE_DIR}/src/api/attention_contents.cpp
  ${PROJECT_SOURCE_DIR}/src/api/grouped_contents.cpp
  ${PROJECT_SOURCE_DIR}/src/plan/schedule.cpp)
target_include_directories(pagewarp_mirror_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(pagewarp_mirror_tests PRIVATE pagewarp::device)

foreach(tests pagewarp_host_tests pagewarp_mirror_tests)
  pagewarp_target_defaults(${tests})
  # Optimising GoogleTest's macros further takes longer than the tests run.
  target_compile_options(${tests} PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O1>)
  target_link_libraries(${tests} PRIVATE GTest::gtest_main)
  add_test(NAME ${tests} COMMAND ${tests} --gtest_brief=1)
endforeach()

add_subdirectory(package)
