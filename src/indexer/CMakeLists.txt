target_sources(pagewarp_core PRIVATE
  cpu/select_keys.cpp
  problem/arguments.cpp
  select_keys.cpp
  validate.cpp)

set_property(SOURCE cpu/select_keys.cpp TARGET_DIRECTORY pagewarp_core
  PROPERTY COMPILE_OPTIONS ${vector_flags})
