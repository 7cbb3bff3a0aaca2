target_sources(pagewarp_core PRIVATE launch.cpp)
