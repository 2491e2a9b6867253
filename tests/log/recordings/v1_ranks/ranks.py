import torch
import torch.distributed as dist

import opscope

dist.init_process_group("gloo")
kept = []
for step in range(8):
    total = torch.ones(65536)
    dist.all_reduce(total)
    if dist.get_rank() == 1:
        kept.append(total)
    opscope.step()
dist.destroy_process_group()
