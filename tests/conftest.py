import os

# Tests run side by side, each often with a process of its own: one thread each is quickest.
os.environ.setdefault("OMP_NUM_THREADS", "1")
