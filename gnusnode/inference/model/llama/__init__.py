"""llama.cpp's context, and the choice of kernels."""
