/* Sees torch refuse to use CUDA in a forked child. It raises before it calls the driver. */
#pragma once

/* Call before each os.fork, with the GIL. Idempotent. */
void fg_torch_cuda_hook(void);
