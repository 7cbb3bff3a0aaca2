target_sources(pagewarp_core PRIVATE bfloat16.cu choice.cpp float16.cu launch.cu)
