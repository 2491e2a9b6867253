import os

# Tests run side by side, each often with a process of its own: one thread each is quickest.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A fault inside the recorder must fail a test, where for a user it would only warn.
os.environ.setdefault("OPSCOPE_DEBUG", "1")
