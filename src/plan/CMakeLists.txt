target_sources(pagewarp_core PRIVATE schedule.cpp)
if(PAGEWARP_CUDA)
  target_sources(pagewarp_core PRIVATE planner.cu)
endif()
