# Read at the start of llama.cpp's project. llama-cpp-python forces this library on in CMake's cache
# and never loads it, yet it is about half of the files to compile. A plain variable hides the cache.
set(LLAMA_BUILD_COMMON OFF)
