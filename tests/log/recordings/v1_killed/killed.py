import os
import signal

import torch

library = torch.library.Library("faulty", "DEF")
library.define("stop(Tensor x) -> Tensor")
library.impl("stop", lambda x: os.kill(os.getpid(), signal.SIGKILL), "CPU")
table = torch.ones(2**18)
torch.ops.faulty.stop(table)
