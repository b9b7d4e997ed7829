import os

# Read when SGLang, Triton and torch are imported. Ranks are forks, which OpenMP's threads hang.
os.environ.update(
    TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
)
