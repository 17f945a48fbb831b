"""An NVIDIA GPU as a device: cuBLAS, cuSOLVER and tcsolve's own kernels, all called through CuPy."""
