import os
import sys

import torch.distributed as dist


def leave():
    """End a rank without the interpreter's shutdown, which gloo's threads can abort just after a collective."""
    if dist.is_initialized():
        dist.barrier()
    sys.stdout.flush()
    os._exit(0)
