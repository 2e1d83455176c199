# llama-cpp-python also builds these parts, which evalkit never calls and which take most of the time.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
