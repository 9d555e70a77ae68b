"""The stand-in's core on a real GPU: it holds memory, and works for each token. Its token is the card's UUID."""

import sys
import time

import torch

held = torch.empty(int(torch.cuda.mem_get_info()[1] * 0.3), dtype=torch.uint8, device="cuda")
matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
for _ in sys.stdin:
    for _ in range(10):
        matrix @ matrix
    torch.cuda.synchronize()
    print(f"GPU-{torch.cuda.get_device_properties(0).uuid}", flush=True)
time.sleep(600)
