# Shortens the build of llama-server. CMake reads this at the start of llama.cpp's project.
#
# ggml, libllama, sampling and drafting keep the flags of a release build for this CPU. The rest is
# most of the code and almost none of a request's time: HTTP, options, templates, audio and images.
function(build_the_rest_quickly)
    foreach(target llama-common mtmd cpp-httplib server-context llama-server-impl)
        target_compile_options(${target} PRIVATE -O1)
    endforeach()
    foreach(target llama-common mtmd server-context llama-server-impl)
        target_precompile_headers(${target} PRIVATE
            <algorithm> <filesystem> <fstream> <functional> <map> <mutex> <random> <regex> <set>
            <sstream> <thread> <unordered_map> <unordered_set>)
    endforeach()
    file(GLOB for_each_token common/sampling.cpp common/speculative.cpp common/ngram-*.cpp)
    set_source_files_properties(${for_each_token} TARGET_DIRECTORY llama-common
        PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
endfunction()
cmake_language(DEFER CALL build_the_rest_quickly)
