# How gnusnode builds llama.cpp. CMake reads this at the start of llama-cpp-python's project, and
# plain variables hide those of its cache.

# Nothing loads the vision tools or the common library, which are half of the files to compile.
set(LLAVA_BUILD OFF)
set(LLAMA_BUILD_COMMON OFF)

# A disk image or a bundle may run on an older CPU than this one.
set(GGML_NATIVE OFF)

if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
    # The CPU's back end is built once for each of several CPUs, and a node loads the best that it
    # can run: see gnusnode/inference/model/llama/backend.py.
    set(GGML_BACKEND_DL ON)
    set(GGML_CPU_ALL_VARIANTS ON)
    set(CMAKE_INSTALL_BINDIR llama_cpp/lib)

    # ggml has no option to build only some, so its list is edited. The others add minutes and
    # little speed, and Debian 12's compiler cannot build those for Armv9.
    set(x86 "sse42|haswell|skylakex|cascadelake")
    include(CheckCCompilerFlag)
    check_c_compiler_flag(-mavxvnni HAS_AVX_VNNI) # from GCC 11
    if(HAS_AVX_VNNI)
        string(APPEND x86 "|alderlake|zen4")
    endif()
    set(arm "armv8.0_1|armv8.2_2|armv8.6_1")
    set(list_file "${CMAKE_CURRENT_SOURCE_DIR}/vendor/llama.cpp/ggml/src/CMakeLists.txt")
    file(READ "${list_file}" text)
    string(REGEX REPLACE " (ggml_add_cpu_backend_variant\\()" " #\\1" text "${text}")
    string(REGEX REPLACE "#(ggml_add_cpu_backend_variant\\((${x86}|${arm})[ )])" "\\1" text "${text}")
    file(WRITE "${list_file}" "${text}")
endif()
